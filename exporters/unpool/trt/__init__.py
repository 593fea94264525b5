"""TensorRT: the plugins, and building and running engines."""

from unpool.trt.build import BuildResult, build_engine
from unpool.trt.engine import Engine
from unpool.trt.loader import load_plugins
from unpool.trt.readiness import Status, status

__all__ = ["BuildResult", "Engine", "Status", "build_engine", "load_plugins", "status"]
