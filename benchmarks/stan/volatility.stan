data {
  int centred, N;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> sd, nu;
  vector[N] raw;
}
transformed parameters {
  vector[N] a = centred ? raw : sd * cumulative_sum(raw);
}
model {
  mu ~ normal(0, 2);
  sd ~ normal(0, 0.2);
  nu ~ gamma(2, 0.1);
  if (centred) {
    raw ~ normal(append_row(0, raw[1 : N - 1]), sd);
  } else {
    raw ~ std_normal();
  }
  y ~ student_t(nu, 0, exp(mu + a));
}
