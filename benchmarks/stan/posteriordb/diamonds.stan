data {
  int N;
  matrix[N, 24] x;
  vector[N] y;
}
parameters {
  vector[24] b;
  real Intercept;
  real<lower=0> sigma;
}
model {
  b ~ std_normal();
  Intercept ~ student_t(3, 8, 10);
  sigma ~ student_t(3, 0, 10);
  y ~ normal_id_glm(x, Intercept, b, sigma);
}
