functions {
  #include effects.stanfunctions
}
data {
  int centred, N;
  vector[N] sigma, y;
}
parameters {
  real mu;
  real<lower=0> sd_a;
  vector[N] raw;
}
transformed parameters {
  vector[N] a = effect(raw, mu, sd_a, centred);
}
model {
  mu ~ normal(0, 5);
  sd_a ~ normal(0, 10);
  raw ~ raw_effect(mu, sd_a, centred);
  y ~ normal(a, sigma);
}
