"""The Ingest service: validate, journal, reply."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from collector.formats.tfprof.graph import graph_ops
from collector.model.errors import InputError
from collector.model.recording import Recording
from collector.proto.v1 import ingest_pb2 as pb
from collector.proto.v1.batch_pb2 import Batch, Sequence
from collector.proto.v1.ingest_pb2_grpc import IngestServicer, add_IngestServicer_to_server
from collector.proto.v1.journal_pb2 import Record
from collector.server.engine import Engine
from collector.server.errors import UnavailableError
from collector.server.ingest.intake import Intake
from collector.server.ingest.presence import Attendance
from collector.wire import validation
from collector.wire.batches import cut
from collector.wire.limits import FORMAT

_UNSENT_ACKS = 32  # of one stream; past that it is not read, so a client that reads no acks stalls only itself


class IngestService(IngestServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._intake, self._limits = Intake(engine), engine.settings.limits

    async def RecordOneOp(self, request: pb.RecordOneOpRequest, context: Any) -> pb.Receipt:
        with self._counting_refusals():
            validation.check_one_op(request, self._limits)
            duplicate = await self._intake.accept(request, [Record(one_op=request)], [request.device.lower()])
        return pb.Receipt(settings=self._intake.settings(request.run), duplicate=duplicate)

    async def StepDone(self, request: pb.StepDoneRequest, context: Any) -> pb.Receipt:
        with self._counting_refusals():
            validation.check_step_done(request, self._limits)
            duplicate = await self._intake.accept(request, [Record(step_done=request)], [])
        return pb.Receipt(settings=self._intake.settings(request.run), duplicate=duplicate)

    async def AddOpMetrics(self, request: pb.AddOpMetricsRequest, context: Any) -> pb.Receipt:
        with self._counting_refusals():
            recording = Recording(request.worker, op_metrics=[(request.device, request.db)])
            return await self._add(request.run, recording, request.sequence)

    async def AddGraph(self, request: pb.AddGraphRequest, context: Any) -> pb.Receipt:
        with self._counting_refusals():
            ops = await asyncio.to_thread(graph_ops, request.graph, request.op_log)
            return await self._add(request.run, Recording(request.worker, ops=ops), Sequence())

    async def Stream(self, request_iterator: AsyncIterator[Batch], context: Any) -> AsyncIterator[pb.Ack]:
        """Reads ahead of its acks, so that one stream's batches can share a group commit."""
        acks: asyncio.Queue[asyncio.Task[pb.Ack] | None] = asyncio.Queue()
        room = asyncio.Semaphore(_UNSENT_ACKS)
        attendance = Attendance(self._engine)

        async def read() -> None:
            async for batch in request_iterator:
                await attendance.note_batch(batch)
                await room.acquire()
                turn = self._intake.turn(batch.run)
                await turn.acquire()
                ack = asyncio.create_task(self._acknowledge(batch))
                ack.add_done_callback(lambda _, turn=turn: turn.release())  # type: ignore[misc]
                acks.put_nowait(ack)

        reading = asyncio.create_task(read())
        reading.add_done_callback(lambda _: acks.put_nowait(None))
        try:
            while ack := await acks.get():
                answer = await ack
                await attendance.note_ack(answer)
                yield answer
                room.release()
            await reading
        except DecodeError:
            raise InputError("a message of the stream is not a Batch") from None
        finally:
            attendance.note_end()
            unfinished = [reading, *filter(None, (acks.get_nowait() for _ in range(acks.qsize())))]
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)

    async def _acknowledge(self, batch: Batch) -> pb.Ack:
        if {field.name for field, _ in batch.ListFields()} == {"run", "worker"}:
            return pb.Ack(settings=self._intake.settings(batch.run), format=FORMAT)
        try:
            with self._counting_refusals():
                # What was counted is never refused, even if the limits have been lowered since.
                if not (duplicate := await self._intake.has_seen(batch)):
                    validation.check_batch(batch, self._limits)
                    duplicate = await self._intake.accept(batch, [Record(batch=batch)], _devices(batch))
        except InputError as error:
            return pb.Ack(number=batch.sequence.number, refusal=str(error), format=FORMAT)
        return pb.Ack(
            number=batch.sequence.number,
            duplicate=duplicate,
            missing_ops=self._intake.missing_ops(batch),
            settings=self._intake.settings(batch.run),
            format=FORMAT,
        )

    async def _add(self, run: str, recording: Recording, sequence: Sequence) -> pb.Receipt:
        """Input of any size, as batches that fit a record. The last carries the call's own sequence."""

        def split() -> list[Batch]:
            validation.check_recording(recording, self._limits)
            batches = list(cut(recording, run))
            for part, batch in enumerate(reversed(batches)):
                batch.sequence.CopyFrom(sequence)
                if part and sequence.stream:
                    seed = b"%d.%d" % (sequence.stream, part)
                    batch.sequence.stream = int.from_bytes(blake2b(seed, digest_size=8).digest(), "little")
                validation.check_batch(batch, self._limits)
            return batches

        batches = await asyncio.to_thread(split)
        async with self._intake.turn(run):
            records = [Record(batch=batch) for batch in batches]
            duplicate = await self._intake.accept(batches[-1], records, _devices(batches[-1]))
        return pb.Receipt(settings=self._intake.settings(run), duplicate=duplicate)

    @contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except (InputError, UnavailableError) as error:
            self._intake.count_refusal(error)
            raise


def _devices(batch: Batch) -> set[str]:
    return {part.device for parts in (batch.events, batch.cores, batch.op_metrics) for part in parts}


def add_to(server: grpc.aio.Server, engine: Engine) -> None:
    add_IngestServicer_to_server(IngestService(engine), server)
