// The states are integrated out by a Kalman filter: level, slope, and the last 11 seasons.
data {
  int N;
  vector[N] y;
}
transformed data {
  matrix[13, 13] step = rep_matrix(0, 13, 13);
  matrix[13, 1] seen = rep_matrix(0, 13, 1);
  step[1, 1 : 2] = [1, 1];
  step[2, 2] = 1;
  step[3, 3 : 13] = rep_row_vector(-1, 11);
  step[4 : 13, 3 : 12] = identity_matrix(10);
  seen[1, 1] = 1;
  seen[3, 1] = 1;
  vector[13] first = append_row(340, rep_vector(0, 12));
  matrix[13, 13] spread = diag_matrix(append_row([100, 0.25]', rep_vector(25, 11)));
}
parameters {
  real<lower=0> sd_level, sd_slope, sd_season, sd_noise;
}
model {
  [sd_level, sd_season, sd_noise] ~ normal(0, 0.5);
  sd_slope ~ normal(0, 0.05);
  // Stan wants a positive definite matrix.
  vector[13] variances = append_row(square([sd_level, sd_slope, sd_season]'), rep_vector(1e-14, 10));
  to_matrix(y') ~ gaussian_dlm_obs(seen, step, [square(sd_noise)]', diag_matrix(variances), first, spread);
}
