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

ak_status ak_load_module(const char *name, const ak_backend_table **table) {
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/libattnkit_%s.so", library_folder, name);
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    const ak_backend_table *found = module ? dlsym(module, AK_MODULE_SYMBOL) : NULL;
    if (!found) return AK_REFUSE(AK_UNSUPPORTED, "the %s module did not load: %s", name, dlerror());
    if (strcmp(found->version, AK_VERSION) != 0 || found->problem_bytes != sizeof(ak_attention))
        return AK_REFUSE(AK_UNSUPPORTED, "the %s module (%s) is from another build than the library (%s)", name,
                         found->version, AK_VERSION);
    *table = found;
    return AK_OK;
}
