data {
  int N;
  matrix[N, 5] lags;
  vector[N] y;
}
parameters {
  real alpha;
  vector[5] beta;
  real<lower=0> sigma;
}
model {
  alpha ~ normal(0, 10);
  beta ~ normal(0, 10);
  sigma ~ cauchy(0, 2.5);
  y ~ normal_id_glm(lags, alpha, beta, sigma);
}
