functions {
  #include effects.stanfunctions
}
data {
  int centred, N, J;
  array[N] int county;
  vector[N] x, y;
}
parameters {
  real mu_a, mu_b;
  real<lower=0> sd_a, sd_b, noise;
  vector[J] raw_a, raw_b;
}
transformed parameters {
  vector[J] a = effect(raw_a, mu_a, sd_a, centred);
  vector[J] b = effect(raw_b, mu_b, sd_b, centred);
}
model {
  [mu_a, mu_b] ~ normal(0, 10);
  [sd_a, sd_b, noise] ~ normal(0, 1);
  raw_a ~ raw_effect(mu_a, sd_a, centred);
  raw_b ~ raw_effect(mu_b, sd_b, centred);
  y ~ normal(a[county] + b[county] .* x, noise);
}
