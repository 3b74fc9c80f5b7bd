data {
  int N;
  int J;
  array[N] int county;
  vector[N] floor_measure, log_radon;
}
parameters {
  real mu_alpha, beta;
  real<lower=0> sigma_alpha, sigma;
  vector[J] z;
}
transformed parameters {
  vector[J] alpha = mu_alpha + sigma_alpha * z;
}
model {
  [mu_alpha, beta] ~ normal(0, 10);
  [sigma_alpha, sigma] ~ normal(0, 1);
  z ~ std_normal();
  log_radon ~ normal(alpha[county] + beta * floor_measure, sigma);
}
