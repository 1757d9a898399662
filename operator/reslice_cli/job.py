"""An ElasticTrainingJob as the commands see it."""

from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError

from reslice_cli import CliError
from reslice_operator.api.model import Json, first_problem
from reslice_operator.api.spec import Spec
from reslice_operator.api.status import Status


@dataclass(frozen=True)
class TrainingJob:
    resource: Json
    spec: Spec
    status: Status

    @classmethod
    def of(cls, resource: Json) -> Self:
        try:
            return cls(
                resource,
                Spec.model_validate(resource["spec"]),
                Status.from_json(resource.get("status", {})),
            )
        except ValidationError as error:
            name = resource["metadata"]["name"]
            raise CliError(f"cannot read job {name} ({first_problem(error)}); upgrade reslice") from None

    @property
    def name(self) -> str:
        return str(self.resource["metadata"]["name"])

    @property
    def message(self) -> str:
        return (
            self.status.message or "no operator has picked this job up; check that it runs, and watches this namespace"
        )
