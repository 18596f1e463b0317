# Writes the made-up rows.csv, and R's answers for them to answers.json. Run it in this folder: Rscript answers.R
suppressMessages({library(survival); library(MASS); library(sandwich); library(statmod); library(jsonlite)})
set.seed(1)
n <- 150
d <- data.frame(site = rep(1:3, c(20, 45, 85)), family = rep(1:30, each = 5), ward = rbinom(n, 1, 0.4),
                age = round(rnorm(n, 60, 10)), arm = sample(c("a", "b", "c"), n, TRUE), w = 1.0 * sample(4, n, TRUE))
z <- (d$age - 60) / 25 + (d$arm == "c") / 2 + rnorm(30, 0, 0.3)[d$family]
d$entry <- sample(0:5, n, TRUE)
d$time <- d$entry + ceiling(rexp(n, exp(z) / 8))
d$dead <- rbinom(n, 1, 0.7)
d$visits <- rnegbin(n, 3 * exp(z), 2)
d$cost <- round(rgamma(n, 2, 0.01 / exp(z)))
d$claim <- d$cost * d$dead
d$share <- rbinom(n, d$w, plogis(z)) / d$w
write.csv(d, "rows.csv", row.names = FALSE, quote = FALSE)

cox <- function(f, tests = FALSE) list(
  estimate = coef(f), covariance = vcov(f), aic = AIC(f), concordance = f$concordance[["concordance"]],
  likelihood_ratio = 2 * diff(f$loglik), tests = if (tests) cox.zph(f)$table[, "chisq"] else list())
other <- function(f, v = vcov(f)) list(
  estimate = coef(f), covariance = v, aic = AIC(f), deviance = deviance(f), null_deviance = f$null.deviance,
  dispersion = sum(residuals(f, "pearson")^2) / df.residual(f), theta = if (is.null(f$theta)) NA else f$theta)
tight <- glm.control(1e-13, 200)
nb <- glm.nb(visits ~ age + arm, d, control = tight)
gamma <- glm(cost ~ age + arm, Gamma("log"), d, control = tight)
shares <- glm(share ~ age + arm, binomial, d, weights = w, control = tight)
answers <- list(
  "cox at one site" = cox(coxph(Surv(entry, time, dead) ~ age + arm, d, weights = w), tests = TRUE),
  "cox with strata" = cox(coxph(Surv(time, dead) ~ age + arm + strata(site, ward), d)),
  "cox with sampling weights" = cox(coxph(Surv(entry, time, dead) ~ age + arm + strata(site), d, w / 7, cluster = 1:n)),
  "cox with clusters" = cox(coxph(Surv(time, dead) ~ age + offset(ward) + strata(site), d, cluster = family)),
  "negative binomial" = other(nb),
  "negative binomial with clusters" = other(nb, vcovCL(nb, d$family, type = "HC0")),
  "poisson" = other(glm(visits ~ age + arm, poisson, d, control = tight)),
  "gamma" = other(gamma),
  "gamma with robust errors" = other(gamma, vcovHC(gamma, "HC0")),
  "gamma with weights" = other(glm(cost ~ age + arm, Gamma("log"), d, weights = w, control = tight)),
  "tweedie" = other(glm(claim ~ age + arm, tweedie(1.4, 0), d, control = tight)),
  "binomial" = other(shares),
  "binomial with clusters" = other(shares, vcovCL(shares, d$family, type = "HC0")),
  "squared with weights" = other(glm(cost ~ age + arm, gaussian, d, weights = w)))
lines <- sapply(answers, toJSON, digits = I(10), auto_unbox = TRUE, na = "null")
writeLines(c("{", paste0('"', names(lines), '": ', lines, collapse = ",\n"), "}"), "answers.json")
