data {
  int N;
  vector[N] height, male, earn;
}
transformed data {
  matrix[N, 3] x = append_col(append_col(height, male), height .* male);
  vector[N] y = log(earn);
}
parameters {
  vector[4] beta;
  real<lower=0> sigma;
}
model {
  y ~ normal_id_glm(x, beta[1], beta[2 : 4], sigma);
}
