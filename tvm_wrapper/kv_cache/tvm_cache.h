// manager="tvm": TVM's own cache, with our kernels in its slots.
#pragma once

#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>

#include "ropewalk/ops/device.h"
#include "tvm_wrapper/kv_cache/settings.h"

namespace ropewalk::kv_cache {

// `description` is kept for as long as the cache lives.
tvm::ffi::ObjectRef CreateInTvm(const Settings& settings, const tvm::ffi::Shape& partition,
                                const tvm::ffi::Tensor& example, const ops::Device& device,
                                tvm::ffi::Any description);

// Throws a TypeError that names `function` for anything but a cache from CreateInTvm.
tvm::ffi::Any DescriptionOfTvmCache(std::string_view function, tvm::ffi::AnyView cache);

}  // namespace ropewalk::kv_cache
