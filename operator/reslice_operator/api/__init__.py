"""The ElasticTrainingJob resource. These models are the one source of the CRD and the field reference."""

GROUP = "reslice.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ElasticTrainingJob"
PLURAL = "elastictrainingjobs"

JOB_LABEL = f"{GROUP}/job"
JOB_UID_LABEL = f"{GROUP}/job-uid"
TRAINER_ANNOTATION = "kubectl.kubernetes.io/default-container"
HEAD_TAINT = f"{GROUP}/head"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
POOL_LABEL = "cloud.google.com/gke-nodepool"
HOSTNAME_LABEL = "kubernetes.io/hostname"
HEAD_JOB = "pathways-head"
WORKER_JOB = "pathways-worker"


def worker_name(controller: str, index: int) -> str:
    """The name of one of a Pathways head's slices. JobSet gives its Job the same."""
    return f"{controller}-{WORKER_JOB}-{index}"
