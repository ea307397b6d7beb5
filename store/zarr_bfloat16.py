"""Importing this lets zarr-python open bfloat16 arrays. It needs `zarr` and `ml_dtypes`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from zarr.core.dtype.npy.float import BaseFloat
from zarr.dtype import data_type_registry


@dataclass(frozen=True, kw_only=True)
class BFloat16(BaseFloat[Any, Any]):
    dtype_cls = type(np.dtype(ml_dtypes.bfloat16))
    _zarr_v3_name: ClassVar[str] = "bfloat16"
    _zarr_v2_names: ClassVar[tuple[str, ...]] = ()

    @property
    def item_size(self) -> int:
        return 2

    def to_native_dtype(self) -> Any:
        return np.dtype(ml_dtypes.bfloat16)


data_type_registry.register("bfloat16", BFloat16)
