// Fills in the registry's C structs (core/registry.h) from typed C++.
#pragma once

#include "core/registry.h"

namespace ak {

// A kernel's host code is a struct with a `Problem` type, a `launch`, and whichever of the other two it needs:
//
//   const char *why_not(const ak_device &, const Problem &) const;
//   int64_t workspace_bytes(const ak_device &, const Problem &) const;
//   ak_status launch(const ak_call &, const Problem &) const;
//
// It derives from this, which has the defaults.
template <typename ProblemType> struct HostKernel {
    using Problem = ProblemType;

    const char *name = nullptr;
    uint32_t features = 0; // that the device needs
    int smem_bytes = 0;    // the least that a CTA needs

    const char *why_not(const ak_device &, const Problem &) const { return nullptr; }
    int64_t workspace_bytes(const ak_device &, const Problem &) const { return 0; }
};

// The host code behind a registry entry that was made from a `Host`, or from a struct derived from it.
template <typename Host> const Host &host_of(const ak_kernel *kernel) {
    auto *base = static_cast<const HostKernel<typename Host::Problem> *>(kernel->config);
    return static_cast<const Host &>(*base);
}

template <typename Host> ak_kernel registry_entry(const Host &host) {
    using Problem = typename Host::Problem;
    ak_kernel entry = {};
    entry.name = host.name;
    entry.features = host.features;
    entry.smem_bytes = host.smem_bytes;
    entry.config = static_cast<const HostKernel<Problem> *>(&host);
    entry.why_not = [](const ak_kernel *kernel, const ak_device *device, const void *problem) {
        return host_of<Host>(kernel).why_not(*device, *static_cast<const Problem *>(problem));
    };
    entry.workspace_bytes = [](const ak_kernel *kernel, const ak_device *device, const void *problem) {
        return host_of<Host>(kernel).workspace_bytes(*device, *static_cast<const Problem *>(problem));
    };
    entry.launch = [](const ak_kernel *kernel, const ak_call *call, const void *problem) {
        return host_of<Host>(kernel).launch(*call, *static_cast<const Problem *>(problem));
    };
    return entry;
}

// A family that holds its kernels' host code. Make it a static variable of a function: HIP would also compile a global
// constant for the device. A kernel without a name is one that this build left out, and is not registered.
template <typename Host, int kCount> class KernelFamily : public ak_kernel_family {
  public:
    template <typename... Hosts> explicit KernelFamily(const Hosts &...given) : ak_kernel_family{}, hosts{given...} {
        kernels = entries;
        for (const Host &host : hosts) {
            if (host.name) entries[count++] = registry_entry(host);
        }
    }
    KernelFamily(const KernelFamily &) = delete; // it points into itself

  private:
    Host hosts[kCount];
    ak_kernel entries[kCount] = {};
};

template <typename Host, typename... Others>
KernelFamily(const Host &, const Others &...) -> KernelFamily<Host, 1 + sizeof...(Others)>;

// An operator with one kernel and no workspace.
template <typename Host> const ak_operator *single_kernel_operator(const Host &host) {
    static const KernelFamily family(host);
    static const ak_kernel_family *const kernels[] = {&family, nullptr};
    static const ak_operator op = {kernels};
    return &op;
}

} // namespace ak
