data {
  int N;
  matrix[N, 6] x;
  array[N] int person, item, y;
}
parameters {
  vector[6] beta;
  real<lower=0> sd_id, sd_item;
  vector[316] raw_id;
  vector[24] raw_item;
}
model {
  beta ~ normal(0, 5);
  [sd_id, sd_item] ~ normal(0, 2);
  append_row(raw_id, raw_item) ~ std_normal();
  y ~ bernoulli_logit_glm(x, (sd_id * raw_id)[person] + (sd_item * raw_item)[item], beta);
}
