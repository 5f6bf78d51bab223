// The plug-in's environment variables, which are read once as it loads.
#pragma once

struct settings {
    bool allows_bf16;      // a prompt's products may round their operands to bf16
    bool keeps_statistics; // the counts of served and declined ops are printed at exit
};

// Throws std::runtime_error for a value that it does not know.
settings read_settings();
