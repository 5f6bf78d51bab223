#include "dispatch/module.h"

#include "dispatch/status.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>

static char library_folder[PATH_MAX];

// Resolved at load time: the loader may know us by a relative path, and the host may change directory later.
__attribute__((constructor)) static void find_library_folder(void) {
    Dl_info self;
    if (dladdr(library_folder, &self) && realpath(self.dli_fname, library_folder))
        *strrchr(library_folder, '/') = '\0';
    else
        library_folder[0] = '\0';
}

ak_status ak_open_module(const char *name, ak_device *device, const ak_backend_table **table) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/libattnkit_%s.so", library_folder, name);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    ak_module_function *table_of = NULL;
    if (module) *(void **)&table_of = dlsym(module, AK_MODULE_SYMBOL);
    if (!table_of) return AK_REFUSE(AK_UNSUPPORTED, "the %s module did not load: %s", name, dlerror());
    ak_status status = AK_UNSUPPORTED;
    for (int family = 0; status == AK_UNSUPPORTED && (*table = table_of(family)); family++) {
        if (strcmp((*table)->version, AK_VERSION) != 0 || (*table)->struct_bytes != AK_STRUCT_BYTES)
            return AK_REFUSE(AK_UNSUPPORTED, "the %s module (%s) is from another build than the library (%s)", name,
                             (*table)->version, AK_VERSION);
        status = (*table)->open(device, ak_thread_error());
    }
    return status;
}
