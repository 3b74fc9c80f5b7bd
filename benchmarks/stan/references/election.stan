// The same posterior as ../election.stan, non-centred, with identical rows as one binomial cell.
data {
  int N;
  array[5] int sizes;
  matrix[N, 5] x;
  array[N, 5] int groups;
  array[N] int count, total;
}
parameters {
  vector[5] beta;
  real<lower=0> sd_age, sd_edu, sd_age_edu, sd_state, sd_region;
  vector<multiplier=sd_age>[sizes[1]] age;
  vector<multiplier=sd_edu>[sizes[2]] edu;
  vector<multiplier=sd_age_edu>[sizes[3]] age_edu;
  vector<multiplier=sd_state>[sizes[4]] state;
  vector<multiplier=sd_region>[sizes[5]] region;
}
model {
  beta ~ normal(0, 5);
  [sd_age, sd_edu, sd_age_edu, sd_state, sd_region] ~ normal(0, 1);
  age ~ normal(0, sd_age);
  edu ~ normal(0, sd_edu);
  age_edu ~ normal(0, sd_age_edu);
  state ~ normal(0, sd_state);
  region ~ normal(0, sd_region);
  total ~ binomial_logit_glm(count, x, age[groups[ : , 1]] + edu[groups[ : , 2]]
    + age_edu[groups[ : , 3]] + state[groups[ : , 4]] + region[groups[ : , 5]], beta);
}
