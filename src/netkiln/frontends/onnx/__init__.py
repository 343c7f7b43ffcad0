"""ONNX models as graphs."""

from netkiln.frontends.onnx.files import external_files, read_model
from netkiln.frontends.onnx.importer import import_model
from netkiln.frontends.onnx.library import may_use_users_operators

__all__ = ["external_files", "import_model", "may_use_users_operators", "read_model"]
