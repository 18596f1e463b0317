# One timed path for benchmarks/path_peers.py: Rscript glmnet_path.R FOLDER LOSS FOLDS THRESHOLD REPEATS
suppressMessages(library(glmnet))
given <- commandArgs(TRUE)
read <- function(name, what = "double") {
  file <- file.path(given[1], name)
  readBin(file, what, file.size(file))
}
shape <- read("shape")
X <- if (file.exists(file.path(given[1], "indptr"))) {
  sparseMatrix(i = read("indices", "integer"), p = read("indptr", "integer"), x = read("X"), dims = shape, index1 = FALSE)
} else {
  matrix(read("X"), shape[1])
}
y <- if (given[2] == "cox") survival::Surv(read("time"), read("y")) else read("y")
family <- c(squared = "gaussian", logistic = "binomial", cox = "cox")[[given[2]]]
folds <- as.integer(given[3])
settings <- list(X, y, family = family, lambda = read("alphas"), standardize = FALSE, cox.ties = "efron",
                 control = list(thresh = as.numeric(given[4]), maxit = 1e7, fdev = 0, devmax = 1))
best <- c(Inf, Inf)
for (turn in seq_len(as.integer(given[5]))) {
  started <- c(as.numeric(Sys.time()), sum(proc.time()[1:2]))
  fit <- if (folds) do.call(cv.glmnet, c(settings, nfolds = folds))$glmnet.fit else do.call(glmnet, settings)
  best <- pmin(best, c(as.numeric(Sys.time()), sum(proc.time()[1:2])) - started)
}
intercepts <- if (is.null(fit$a0)) 0 * fit$lambda else fit$a0
writeBin(c(best, as.vector(rbind(as.matrix(fit$beta), intercepts))), file.path(given[1], "out"))
