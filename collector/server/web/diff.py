"""Two selections side by side, of one run or of two."""

import asyncio
from typing import Any

from aiohttp import web

from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.proto.v1.diagnosis_pb2 import DiffRequest, DiffSide
from collector.queries.diff import DIFF
from collector.server.engine import Engine
from collector.server.web.address import Address
from collector.server.web.table import arrange


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    if not (address.get("before") or address.get("after")):
        raise web.HTTPFound(await _halves(engine, address))
    by = address.choice("by", ("type", "op", "scope"))
    before, after = (
        DiffSide(run=address.get(side) or address.run, selector=address.selector(f"{side}_"))
        for side in ("before", "after")
    )
    request = DiffRequest(before=before, after=after, by=DiffRequest.By.Value(f"BY_{by.upper()}"))
    answer = await engine.ask(DIFF, request)
    sorts = ("", "change_ns", "name", "before_ns", "after_ns", "change_pct")
    table = await asyncio.to_thread(arrange, answer.rows, address, sorts, text=("name", "status"), size=25)
    return {"by": by, "answer": answer, "table": table, "runs": (before.run, after.run)}


async def _halves(engine: Engine, address: Address) -> str:
    """With nothing chosen, the earlier half of the selected steps is compared with the later."""
    covered = await engine.compute(address.run, address.selector(), Tier.SUMS, Profile.coverage)
    sides: dict[str, object] = {}
    for side in ("before", "after"):
        sides |= {f"{side}_{name}": address.all(name) for name in ("worker", "device")}
    if covered.steps > 1:
        middle = (covered.first_step + covered.last_step) // 2
        sides |= {"before_steps": f"{covered.first_step}:{middle}", "after_steps": f"{middle + 1}:{covered.last_step}"}
    return address.to_diff(**sides)
