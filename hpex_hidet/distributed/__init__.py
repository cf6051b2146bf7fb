"""Gaudi's `distributed`. Importing it registers the backend "hccl"."""

from hpex_hidet.distributed import hccl

__all__ = ["hccl"]
