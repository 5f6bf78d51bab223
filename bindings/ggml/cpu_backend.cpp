// Finds the library of ggml's CPU back end, and checks its build ID before anything private to it is used.
#include "cpu_backend.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdio>
#include <stdexcept>
#include <string>

// ggml defines these in the CPU back end, which the plug-in does not link.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace {

// The notes of a loaded library, in hexadecimal. One of them is its build ID.
std::string notes_of(const Dl_info &library) {
    const auto *base = static_cast<const unsigned char *>(library.dli_fbase);
    const auto *header = reinterpret_cast<const ElfW(Ehdr) *>(base);
    const auto *segments = reinterpret_cast<const ElfW(Phdr) *>(base + header->e_phoff);
    std::string notes;
    for (int n = 0; n < header->e_phnum; n++) {
        if (segments[n].p_type != PT_NOTE) continue;
        for (size_t i = 0; i < segments[n].p_filesz; i++) {
            char digits[sizeof "ff"];
            std::snprintf(digits, sizeof digits, "%02x", base[segments[n].p_vaddr + i]);
            notes += digits;
        }
    }
    return notes;
}

void check_build_id(const Dl_info &library) {
    const std::string notes = notes_of(library);
    for (const char *build_id : {GGML_CPU_BUILD_IDS}) {
        if (notes.find(build_id) != std::string::npos) return;
    }
    throw std::runtime_error(std::string("it was built for another ggml than ") + library.dli_fname +
                             "; build it again");
}

template <typename Function> void look_up(Function &function, const Dl_info &library, const char *symbol) {
    void *handle = dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    function = handle ? reinterpret_cast<Function>(dlsym(handle, symbol)) : nullptr;
    if (!function) throw std::runtime_error(std::string(library.dli_fname) + " does not export " + symbol);
}

} // namespace

cpu_backend find_cpu_backend(ggml_backend_dev_t device) {
    Dl_info library;
    if (!device || !dladdr(device, &library)) throw std::runtime_error("ggml has no CPU back end");
    check_build_id(library);

    cpu_backend backend;
    look_up(backend.extra_buffer_types, library, "_Z39ggml_backend_cpu_get_extra_buffer_typesv");
    look_up(backend.barrier, library, "ggml_barrier");
    look_up(backend.graph_plan, library, "ggml_graph_plan");
    return backend;
}
