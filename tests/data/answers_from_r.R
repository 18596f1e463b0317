# Writes answers_from_r.json: a made-up table, and what R makes of formulas and conditions on it.
# Run in this folder: Rscript answers_from_r.R
library(splines)
set.seed(1)
n <- 60
d <- data.frame(
  y = round(rexp(n) + 0.1, 2), x = round(rnorm(n, 50, 10), 1), z = round(runif(n, 1, 5), 2), k = sample(0:3, n, TRUE),
  a = sample(c("p", "q", "r"), n, TRUE), b = sample(c("u", "v"), n, TRUE), c = sample(c("e", "f", "g"), n, TRUE)
)
formulas <- c(
  "y ~ x + a", "y ~ .", "y ~ . - a - z", "y ~ .^2", "y ~ z + . + log(x)", "y ~ a * b", "y ~ a:b", "y ~ a:b - 1",
  "y ~ a + a:b", "y ~ b:a + a", "y ~ a * b * c", "y ~ (a + b + x)^2", "y ~ (a + b + c)^2 - a:b", "y ~ a / b",
  "y ~ (a + b) / x", "y ~ a + x %in% a", "y ~ x:a", "y ~ x + x:a", "y ~ a + a:x", "y ~ 0 + a + b", "y ~ x + a - 1",
  "y ~ -1 + x:a + b", "y ~ x + x:a - 1", "y ~ 0 + x + x:a + x:b", "y ~ a:b + a:c", "y ~ a:x + a:b", "y ~ a:b:c + a:b",
  "y ~ a * b - a", "y ~ x - 1 + 1", "y ~ (x + z) * (a + b)", "y ~ x * z + I(x^2)", "y ~ I(x**2) + I(-x^2) + I(2^-z)",
  "y ~ I(x - z - 1) + I(x / z * 2) + I(x - -z) + I(2^z^0.5) + I(1e-2 * x)", "y ~ I(x %% 7) + I(-x %/% 7)",
  "y ~ log(z + 1) + log(x, 2) + log(base = 10, z) + sqrt(x) + exp(-z) + abs(x - 50) + log1p(k)",
  "y ~ pmin(x, 50) + pmax(x - 55, 0, z) + floor(z) + ceiling(z) + sign(x - 50)", "y ~ factor(k) * x",
  "y ~ factor(k, levels = c(2, 0, 1, 3))", "y ~ relevel(factor(a), ref = 'q') * b", "y ~ I(x > 50) * a",
  "y ~ I(x > 50):z", "y ~ 0 + I(x > 50) + a", "y ~ I(a == 'p' | !k > 1 & b != 'u')", "y ~ I(k %in% 1:2) + factor(z > 3)",
  "y ~ ifelse(x > 50, log(x - 50), 0) + ifelse(k > 1, 'high', 'low')", "y ~ cut(x, c(-Inf, 45, 55, Inf))",
  "y ~ cut(k, c(0, 1, 3), include.lowest = TRUE) + cut(k, c(0, 2, 4), right = FALSE, labels = c('lo', 'hi'))",
  "y ~ scale(x) * a + I(z - mean(z)) + I((x - mean(x))^2 / sd(x))", "y ~ poly(x, 3) * b", "y ~ poly(z, 2, raw = TRUE)",
  "y ~ bs(x, knots = c(45, 55), Boundary.knots = c(10, 90)) * b", "y ~ bs(z, degree = 1, knots = 3, Boundary.knots = c(2, 4))",
  "y ~ bs(z, df = 3, Boundary.knots = c(2, 4))", "y ~ ns(x, knots = c(45, 50, 55), Boundary.knots = c(40, 60))",
  "y ~ ns(x, knots = 50, Boundary.knots = c(40, 60)) : poly(z, 2)", "y ~ ns(z, df = 1, Boundary.knots = c(2, 4))",
  "y ~ ns(x, knots = c(42, 45, 50, 52, 55), Boundary.knots = c(40, 60))"
)
gappy <- d
gappy$x[seq(1, n, 4)] <- NA
gappy$a[seq(1, n, 3)] <- NA
conditions <- c(
  "x >= 50", "x > 50 & a == 'p'", "x > 50 | a != 'p'", "!(x > 50 | k == 0)", "a %in% c('p', 'r')", "!a %in% c('p')",
  "!is.na(x) & is.na(a)", "k %in% c(0, 3) & -z < -2", "x / z > 15", "ifelse(is.na(x), z > 3, x > 50)"
)
# A matrix is recorded by the sums of its columns, in which row i has the weight sin(i).
sums <- function(f) unname(drop(sin(1:n) %*% suppressWarnings(model.matrix(as.formula(f), d))))
answers <- list(
  table = d, gappy = gappy[c("x", "a")], formulas = sapply(formulas, sums, simplify = FALSE),
  conditions = sapply(conditions, function(w) which(eval(str2lang(w), gappy)) - 1, simplify = FALSE)
)
writeLines(gsub('\\],"', '],\n"', jsonlite::toJSON(answers, dataframe = "columns", digits = I(11), na = "null")), "answers_from_r.json")
