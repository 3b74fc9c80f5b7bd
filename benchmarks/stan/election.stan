functions {
  #include effects.stanfunctions
}
data {
  int centred, N;
  array[5] int sizes;
  matrix[N, 5] x;
  array[N, 5] int groups;
  array[N] int y;
}
transformed data {
  array[5, N] int g;
  for (k in 1 : 5) {
    g[k] = groups[ : , k];
  }
}
parameters {
  vector[5] beta;
  real<lower=0> sd_age, sd_edu, sd_age_edu, sd_state, sd_region;
  vector[sizes[1]] raw_age;
  vector[sizes[2]] raw_edu;
  vector[sizes[3]] raw_age_edu;
  vector[sizes[4]] raw_state;
  vector[sizes[5]] raw_region;
}
transformed parameters {
  vector[sizes[1]] age = effect(raw_age, 0, sd_age, centred);
  vector[sizes[2]] edu = effect(raw_edu, 0, sd_edu, centred);
  vector[sizes[3]] age_edu = effect(raw_age_edu, 0, sd_age_edu, centred);
  vector[sizes[4]] state = effect(raw_state, 0, sd_state, centred);
  vector[sizes[5]] region = effect(raw_region, 0, sd_region, centred);
}
model {
  beta ~ normal(0, 5);
  [sd_age, sd_edu, sd_age_edu, sd_state, sd_region] ~ normal(0, 1);
  raw_age ~ raw_effect(0, sd_age, centred);
  raw_edu ~ raw_effect(0, sd_edu, centred);
  raw_age_edu ~ raw_effect(0, sd_age_edu, centred);
  raw_state ~ raw_effect(0, sd_state, centred);
  raw_region ~ raw_effect(0, sd_region, centred);
  y ~ bernoulli_logit_glm(x, age[g[1]] + edu[g[2]] + age_edu[g[3]] + state[g[4]] + region[g[5]], beta);
}
