functions {
  #include effects.stanfunctions
}
data {
  int centred, N, num_items, num_people;
  array[N] int item, person, y;
}
parameters {
  real mu;
  real<lower=0> sd_a, sd_b, sd_c;
  vector[num_items] raw_a, raw_b;
  vector[num_people] raw_c;
}
transformed parameters {
  vector[num_items] a = effect(raw_a, 0, sd_a, centred);
  vector[num_items] b = effect(raw_b, mu, sd_b, centred);
  vector[num_people] c = effect(raw_c, 0, sd_c, centred);
}
model {
  mu ~ normal(0, 5);
  sd_a ~ normal(0, 1);
  [sd_b, sd_c] ~ normal(0, 2);
  raw_a ~ raw_effect(0, sd_a, centred);
  raw_b ~ raw_effect(mu, sd_b, centred);
  raw_c ~ raw_effect(0, sd_c, centred);
  y ~ bernoulli_logit(exp(a)[item] .* (c[person] - b[item]));
}
