// The same posterior as ../radon.stan, non-centred, from sums over rows with identical inputs.
data {
  int N, J;
  array[N] int county;
  vector[N] x, count, total, squares;
}
parameters {
  real mu_a, mu_b;
  real<lower=0> sd_a, sd_b, noise;
  vector<offset=mu_a, multiplier=sd_a>[J] a;
  vector<offset=mu_b, multiplier=sd_b>[J] b;
}
model {
  vector[N] m = a[county] + b[county] .* x;
  [mu_a, mu_b] ~ normal(0, 10);
  [sd_a, sd_b, noise] ~ normal(0, 1);
  a ~ normal(mu_a, sd_a);
  b ~ normal(mu_b, sd_b);
  target += -sum(count) * log(noise)
    - (sum(squares) + dot_product(m, count .* m - 2 * total)) / (2 * square(noise));
}
