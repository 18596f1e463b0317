"""scikit-learn estimators, with its parameter names and its scaling of the penalties."""

from thinwire.estimators.classifiers import LinearSVC as LinearSVC
from thinwire.estimators.classifiers import LinearSVCCV as LinearSVCCV
from thinwire.estimators.classifiers import LogisticRegression as LogisticRegression
from thinwire.estimators.classifiers import LogisticRegressionCV as LogisticRegressionCV
from thinwire.estimators.regressors import ElasticNet as ElasticNet
from thinwire.estimators.regressors import ElasticNetCV as ElasticNetCV
from thinwire.estimators.regressors import GammaRegressor as GammaRegressor
from thinwire.estimators.regressors import Lasso as Lasso
from thinwire.estimators.regressors import LassoCV as LassoCV
from thinwire.estimators.regressors import PoissonRegressor as PoissonRegressor
from thinwire.estimators.regressors import PoissonRegressorCV as PoissonRegressorCV
from thinwire.estimators.regressors import Ridge as Ridge
from thinwire.estimators.regressors import RidgeCV as RidgeCV
from thinwire.estimators.regressors import TweedieRegressor as TweedieRegressor
