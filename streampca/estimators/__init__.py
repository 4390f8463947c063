"""The way in from Python."""

from streampca.estimators.correspondence import CorrespondenceAnalysis
from streampca.estimators.loading import load
from streampca.estimators.monitor import Monitor
from streampca.estimators.pca import StreamingPCA
from streampca.estimators.robust import RobustPCA

__all__ = ["CorrespondenceAnalysis", "Monitor", "RobustPCA", "StreamingPCA", "load"]
