// The field is non-centred in the eigenvectors of its scaled adjacency.
data {
  int N;
  matrix[N, 2] x;
  vector[N] expected;
  matrix[N, N] adjacency;
  array[N] int y;
}
transformed data {
  vector[N] root = inv_sqrt(adjacency * rep_vector(1, N));
  vector[N] values = eigenvalues_sym(quad_form_diag(adjacency, root));
  matrix[N, N] basis = diag_pre_multiply(root, eigenvectors_sym(quad_form_diag(adjacency, root)));
}
parameters {
  vector[2] beta;
  real<lower=0> sd, sd_b;
  real<lower=0, upper=1> rho;
  vector[N] raw_a, raw_b;
}
transformed parameters {
  vector[N] a = basis * (sd * raw_a .* inv_sqrt(1 - rho * values));
  vector[N] b = sd_b * raw_b;
}
model {
  beta ~ normal(0, 5);
  [sd, sd_b] ~ normal(0, 1);
  append_row(raw_a, raw_b) ~ std_normal();
  y ~ poisson_log_glm(x, log(expected) + a + b, beta);
}
