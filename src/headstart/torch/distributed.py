"""Collective operations that raise on every rank when any rank fails."""

import io
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from headstart.torch.transaction import ParameterTransaction

T = TypeVar("T")

# Tensors are broadcast in buckets, which bounds both the message count and the extra memory.
_MAX_BUCKET_BYTES = 2**26
# Other ranks re-raise these types, so that an `except` clause matches on all ranks or on none.
_PROPAGATED_ERROR_TYPES = (ValueError, TypeError, KeyboardInterrupt)


class Communicator:
    """The collective operations, implemented for a single process.

    Call them inside `propagate_errors`, in the same order on every rank.

    Attributes:
        rank: This process's rank in the group.
        world_size: The number of ranks.
        leader_rank: The rank that fits the model. The others supply rows and receive the result.
    """

    rank = 0
    world_size = 1
    leader_rank = 0

    @property
    def is_leader(self) -> bool:
        """Whether this process fits the model."""
        return self.rank == self.leader_rank

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Exit the block with an error on every rank or on none. Blocks may be nested."""
        yield

    def all_gather(self, value: T) -> list[T]:
        """Return the values of all ranks on every rank, in rank order.

        Args:
            value: This rank's small, picklable value.
        """
        return [value]

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T | None:
        """Combine the values of all ranks, in rank order starting from the leader.

        Args:
            value: This rank's picklable value.
            combine: An associative function of two values.

        Returns:
            The combined value on the leader, and `None` on other ranks.
        """
        return value

    def broadcast(self, value: T | None) -> T:
        """Return the leader's value on every rank.

        Args:
            value: A picklable value on the leader. Ignored on other ranks.
        """
        return cast(T, value)

    def broadcast_state(
        self,
        model: nn.Module,
        transaction: ParameterTransaction,
        tensors: set[Tensor] | None = None,
    ) -> None:
        """Copy the leader's parameters and buffers to every rank.

        Args:
            model: This rank's replica.
            transaction: Records the writes on this rank.
            tensors: On the leader, the tensors to send; `None` sends all. Ignored on other ranks.
        """


class ProcessGroupCommunicator(Communicator):
    """The collective operations over a `torch.distributed` process group.

    Every transfer is preceded by `_all_gather_status`, and a rank that fails calls it with its
    error. So the other ranks receive the error at their next operation, wherever it occurred.
    """

    def __init__(self, group: Any, model: nn.Module) -> None:
        """Attach to a process group.

        Args:
            group: A process group that contains this process.
            model: Received tensors are placed on its device. It may not be validated yet.
        """
        self._group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This process is not in group=. Call initialize on its members only.")
        parameters = model.parameters() if isinstance(model, nn.Module) else iter(())
        self._device = next(parameters, torch.empty(0)).device
        # True once all ranks have received an error, or a transfer has failed.
        self._is_aborted = False

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._is_aborted:
                self._all_gather_status(error=error)
            raise
        self._all_gather_status()

    def all_gather(self, value: T) -> list[T]:
        payloads = self._all_gather_status(_serialize_value(value))
        return [_deserialize_value(payload, self._device) for payload in payloads]

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T | None:
        # A binary tree, so that no rank stores more than two values at a time.
        offset = (self.rank - self.leader_rank) % self.world_size
        for level in range((self.world_size - 1).bit_length()):
            stride = 2**level
            is_sender = offset % (2 * stride) == stride
            is_receiver = offset % (2 * stride) == 0 and offset + stride < self.world_size
            with self.propagate_errors():
                message = [_serialize_value(value) if is_sender else b""]
            with self._abort_on_error():
                if is_sender:
                    destination = self._get_global_rank(offset - stride)
                    dist.send_object_list(message, destination, self._group)
                elif is_receiver:
                    source = self._get_global_rank(offset + stride)
                    dist.recv_object_list(message, source, self._group)
            with self.propagate_errors():
                if is_receiver:
                    value = combine(value, _deserialize_value(message[0], self._device))
        return value if self.is_leader else None

    def broadcast(self, value: T | None) -> T:
        with self.propagate_errors():
            message = [_serialize_value(value) if self.is_leader else b""]
        with self._abort_on_error():
            dist.broadcast_object_list(message, self._get_global_rank(0), self._group)
        with self.propagate_errors():
            return _deserialize_value(message[0], self._device)

    def broadcast_state(
        self,
        model: nn.Module,
        transaction: ParameterTransaction,
        tensors: set[Tensor] | None = None,
    ) -> None:
        transaction.revert_side_effects()
        state: list[Tensor] = [*model.parameters(), *model.buffers()]
        layout_hash = hash(tuple((tensor.shape, tensor.itemsize) for tensor in state))
        if len(set(self.all_gather(layout_hash))) > 1:
            raise ValueError("The ranks have different models. Build the same one on each rank.")
        indices = self.broadcast(
            [index for index, tensor in enumerate(state) if tensors is None or tensor in tensors]
        )
        for bucket in _iter_buckets([state[index] for index in indices]):
            self._broadcast_bucket(bucket, transaction)
        transaction.revert_side_effects()

    def _broadcast_bucket(self, bucket: list[Tensor], transaction: ParameterTransaction) -> None:
        """Broadcast tensors as bytes, which every backend supports and which compare exactly."""
        with self.propagate_errors():
            local_bytes = [_copy_to_bytes(tensor).to(self._device) for tensor in bucket]
            message = torch.cat(local_bytes)
        with self._abort_on_error():
            dist.broadcast(message, self._get_global_rank(0), self._group)
        with self.propagate_errors():
            leader_bytes = message.split([len(part) for part in local_bytes])
            for tensor, local, received in zip(bucket, local_bytes, leader_bytes, strict=True):
                if not torch.equal(local, received):
                    value = received.clone().view(tensor.dtype).view(tensor.shape)
                    transaction.write_tensor(tensor, value)

    def _get_global_rank(self, offset: int) -> int:
        """Return the global rank of the process `offset` ranks after the leader."""
        return dist.get_global_rank(self._group, (self.leader_rank + offset) % self.world_size)

    @contextmanager
    def _abort_on_error(self) -> Iterator[None]:
        """Guard a transfer: after one fails, a status exchange would only time out as well."""
        self._is_aborted = True
        yield
        self._is_aborted = False

    def _all_gather_status(
        self, payload: bytes = b"", error: BaseException | None = None
    ) -> list[bytes]:
        """Exchange error states, and raise another rank's error if this rank has none.

        Args:
            payload: Sent to every rank along with the status.
            error: This rank's error, which the caller re-raises.

        Returns:
            The payloads of all ranks, in rank order.
        """
        local_failure = None
        if error is not None:
            local_failure = (_get_propagated_type(error), f"{type(error).__name__}: {error}")
        statuses: list[Any] = [None] * self.world_size
        with self._abort_on_error():
            dist.all_gather_object(statuses, (payload, local_failure), self._group)
        for rank, (_, failure) in enumerate(statuses):
            if failure is None:
                continue
            self._is_aborted = True
            if error is None:
                error_type, message = failure
                raise error_type(f"headstart.initialize failed on rank {rank}. {message}")
        return [rank_payload for rank_payload, _ in statuses]


def create_communicator(model: nn.Module, group: Any) -> Communicator:
    """Create the communicator for one call.

    Args:
        model: The model with its wrappers. A DDP wrapper supplies the default group.
        group: A `torch.distributed` process group, or `None`.
    """
    wrapper = getattr(model, "_orig_mod", model)  # `torch.compile` may wrap DDP.
    if group is None and isinstance(wrapper, nn.parallel.DistributedDataParallel):
        group = wrapper.process_group
    return Communicator() if group is None else ProcessGroupCommunicator(group, model)


def _get_propagated_type(error: BaseException) -> type[BaseException]:
    matches = (base for base in _PROPAGATED_ERROR_TYPES if isinstance(error, base))
    return next(matches, RuntimeError)


def _iter_buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield consecutive groups of at most `_MAX_BUCKET_BYTES`, or of one larger tensor."""
    bucket: list[Tensor] = []
    byte_count = 0
    for tensor in tensors:
        if bucket and byte_count + tensor.nbytes > _MAX_BUCKET_BYTES:
            yield bucket
            bucket = []
            byte_count = 0
        bucket.append(tensor)
        byte_count += tensor.nbytes
    if bucket:
        yield bucket


def _copy_to_bytes(tensor: Tensor) -> Tensor:
    """Return the elements of `tensor` as a uint8 tensor of shape (tensor.nbytes,)."""
    flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _serialize_value(value: Any) -> bytes:
    """Pickle `value`, storing tensors without their device index or the rest of their storage."""

    class TensorPickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            return _copy_to_bytes(item).cpu().numpy(), item.dtype, tuple(item.shape), item.is_cpu

    buffer = io.BytesIO()
    TensorPickler(buffer).dump(value)
    return buffer.getvalue()


def _deserialize_value(payload: bytes, device: torch.device) -> Any:
    """Invert `_serialize_value`, placing tensors that were on an accelerator on `device`."""

    class TensorUnpickler(pickle.Unpickler):
        def persistent_load(self, fields: Any) -> Tensor:
            data, dtype, shape, is_cpu = fields
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else device)
            if tensor.numel():
                tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
            return tensor

    # Unpickling a batch's `TreeSpec` instantiates a class that PyTorch has deprecated.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return TensorUnpickler(io.BytesIO(payload)).load()
