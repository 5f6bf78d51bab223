#include "settings.h"

#include <strings.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace {

bool read_switch(const char *name, bool by_default) {
    const char *value = std::getenv(name);
    if (!value || !*value) return by_default;
    for (const char *word : {"1", "on", "true", "yes"}) {
        if (strcasecmp(value, word) == 0) return true;
    }
    for (const char *word : {"0", "off", "false", "no"}) {
        if (strcasecmp(value, word) == 0) return false;
    }
    throw std::runtime_error(std::string(name) + " is \"" + value + "\"; expected 0 or 1");
}

} // namespace

settings read_settings() {
    return {read_switch("ATTNKIT_GGML_BF16", true), read_switch("ATTNKIT_GGML_STATISTICS", false)};
}
