from torch import Tensor

from hpex_hidet._ops._core.family import Family, Maker, Named


def _small_call(call: Named, make: Maker) -> Named:
    p, cos, ids = call["p"], call["cos"], call["position_ids"]
    rows, positions, turn = make.rows(p.shape[:-1], p.shape[-1]), 50, make.between(-1, 1)

    def table(model: Tensor) -> Tensor:
        if ids is None:
            return make.broadcast(model, (*rows, cos.shape[-1]), turn)
        return make.tensor(model, (positions, cos.shape[-1]), turn)

    small = {"p": make.tensor(p, (*rows, p.shape[-1])), "cos": table(cos)}
    if "grad" in call:
        small["grad"] = make.tensor(call["grad"], small["p"].shape)
    else:
        small["sin"] = small["cos"] if call["pairing"] == "cached" else table(call["sin"])
    return small | {"position_ids": make.broadcast(ids, rows, make.integers(0, positions))}


ROPE = Family("rope", _small_call, flags=["position_ids", "backward"])
