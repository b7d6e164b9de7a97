import pytest

from collector.model.tracing.collectives import is_collective_kernel, is_collective_type, launches_collectives


@pytest.mark.parametrize(
    "name",
    [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "rcclGenericKernel<2, false>",
        "mscclKernel_Sum_hip_bfloat16_Simple_false",
        "oneccl_allreduce_small",
        "hcom_allGather__123_0_1",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "_ZN5aiter26cross_device_reduce_2stageIfLi8EEEvPNS_8RankDataE",
        "void quickreduce::allreduce_prototype_twoshot<half>()",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(AllReduceParams)",
        "void tensorrt_llm::kernels::moe_comm::moeA2ADispatchKernel<8>(int const*)",
        "void deep_ep::intranode::notify_dispatch<8>(int const*)",
        "void dpsk::ep::internode::cached_notify<false>(int, int)",
        "_ZN7deep_ep12internode_ll7combineILb0EEEvPv",
        "void my_fork::internode_ll::dispatch<true, 7168>(void*)",
        "void mori::moe::EpCombineIntraNodeKernel<hip_bfloat16>(EpDispatchCombineArgs)",
        "void (anonymous namespace)::dispatchKernel<10u, true, false>(int*)",
        "void a2a_dispatch_send_kernel<false, 16>(unsigned long)",
        "nvshmemi_proxy_rma_entrypoint",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>()",
        "two_shot_all_reduce_kernel_inplace",
    ],
)
def test_a_library_s_kernel_is_a_collective(name):
    assert is_collective_kernel(name)


@pytest.mark.parametrize(
    "name",
    [
        "void at::native::reduce_kernel<512, 1>(ReduceOp)",
        "small_reduce_kernel",
        "void copy_kernel<ncclDataType_t>(ncclDataType_t)",
        "_Z11copy_kernelP14ncclDataType_t",
        "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
        "void dpsk::ep::cuda::get_dispatch_layout<256, 32, 8>(long const*)",
        "void flash::flash_fwd_splitkv_combine_kernel<Traits>(Params)",
        "moeA2APrepareDispatchKernel(int*)",
        "cccl_scan_kernel",
        "void cutlass::gemm::collective::kernel<Mma>()",
    ],
)
def test_a_kernel_that_only_sounds_like_one_is_not(name):
    assert not is_collective_kernel(name)


def test_launchers_and_op_types():
    launchers = ["record_param_comms", "nccl:all_reduce", "symm_mem::one_shot_all_reduce", "_C_custom_ar::all_reduce"]
    others = ["aten::all", "symm_mem::fused_all_gather_matmul", "aten::mm"]
    assert [name for name in launchers + others if launches_collectives(name)] == launchers

    types = ["all-reduce-start", "ragged-all-to-all", "collective-permute", "psum", "CollectiveReduceV2"]
    others = ["reduce", "gather", "CollectiveInitializeCommunicator", "pmap"]
    assert [name for name in types + others if is_collective_type(name)] == types
