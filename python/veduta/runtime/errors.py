"""Exceptions for invalid input. The command line prints each as one line."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType


class PhotoError(ValueError):
    """A photo cannot be read.

    Parameters
    ----------
    name, cause : str
        The photo's path or position, and the reason for the failure. Both are also attributes.

    Examples
    --------
    >>> veduta.read_image("missing.jpg")
    Traceback (most recent call last):
    veduta.runtime.errors.PhotoError: missing.jpg: no such file or directory
    """

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


class DataError(ValueError):
    """A set of photos or labels cannot be used as given.

    Examples
    --------
    >>> veduta.discover_concepts([])
    Traceback (most recent call last):
    veduta.runtime.errors.DataError: there are no photos
    """


class ModelFileError(ValueError):
    """A file is not a model or index that this version can open.

    Examples
    --------
    >>> veduta.load("survey/0012.jpg")
    Traceback (most recent call last):
    veduta.runtime.errors.ModelFileError: survey/0012.jpg is not a veduta scene model...
    """


class BackboneError(ValueError):
    """A pretrained network cannot be found, exported or run.

    Examples
    --------
    >>> open("empty.onnx", "w").close()
    >>> veduta.SceneClassifier(backbone="empty.onnx").fit(photos, labels)
    Traceback (most recent call last):
    veduta.runtime.errors.BackboneError: ...empty.onnx...
    """


class MissingExtraError(ImportError):
    """A feature needs an optional dependency."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, which belongs to `extra`, or raise a `MissingExtraError` that names
    `purpose` and gives the `pip install` command.
    """
    try:
        return import_module(module)
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError):
            raise MissingExtraError(
                f"{purpose} needs {module}, which is installed but does not load ({error}): "
                "install it again in a new environment"
            ) from error
        packages = " ".join(f'"{package}"' for package in _list_requirements(extra))
        raise MissingExtraError(
            f"{purpose} needs {module}, of the extra [{extra}]: run pip install {packages}"
        ) from error


def _list_requirements(extra: str) -> Iterator[str]:
    """Yield the packages of `extra`. `veduta[extra]` would fail, because veduta is not on PyPI."""
    from importlib.metadata import requires

    for requirement, _, marker in (line.partition(";") for line in requires("veduta") or ()):
        if extra in marker.replace("'", '"').split('"'):
            if requirement.startswith("veduta["):
                yield from _list_requirements(requirement.strip().removeprefix("veduta[")[:-1])
            else:
                yield requirement.strip()
