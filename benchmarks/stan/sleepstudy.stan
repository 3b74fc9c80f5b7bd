data {
  int N;
  matrix[N, 2] x;
  array[N] int subject;
  vector[N] y;
}
parameters {
  vector[2] beta;
  vector<lower=0>[2] sd;
  cholesky_factor_corr[2] raw_correlation;
  matrix[18, 2] raw_a;
  real<lower=0> noise;
}
transformed parameters {
  matrix[18, 2] a = raw_a * diag_pre_multiply(sd, raw_correlation)';
}
model {
  beta ~ normal(0, 500);
  append_row(sd, noise) ~ normal(0, 50);
  raw_correlation ~ lkj_corr_cholesky(2);
  to_vector(raw_a) ~ std_normal();
  y ~ normal_id_glm(x, rows_dot_product(a[subject], x), beta, noise);
}
