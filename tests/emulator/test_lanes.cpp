// Compares the emulator's register layouts with AMD's own tables, in the folder that the argument names.
#include "matrix.h"

#include <fstream>
#include <iostream>
#include <sstream>

template <typename Layout> std::string table_of() {
    std::ostringstream text;
    text << "operand,lane,elements in register order\n";
    const struct {
        char name;
        emulator::At (*place)(int, int);
        int count;
    } operands[] = {{'A', Layout::a, Layout::kA}, {'B', Layout::b, Layout::kB}, {'D', Layout::d, Layout::kD}};
    for (auto [name, place, count] : operands)
        for (int lane = 0; lane < Layout::kLanes; lane++) {
            text << name << ',' << lane << ',';
            for (int n = 0; n < count; n++)
                text << place(lane, n).row << ':' << place(lane, n).column << (n + 1 < count ? ' ' : '\n');
        }
    return text.str();
}

int main(int, char **argv) {
    const std::string mfma = table_of<emulator::Mfma>(), wmma = table_of<emulator::Wmma>();
    for (std::string name :
         {"cdna2-v_mfma_f32_16x16x16f16", "cdna2-v_mfma_f32_16x16x16bf16_1k", "cdna3-v_mfma_f32_16x16x16_f16",
          "cdna3-v_mfma_f32_16x16x16_bf16", "rdna3-v_wmma_f32_16x16x16_f16", "rdna3-v_wmma_f32_16x16x16_bf16"}) {
        std::ifstream file(argv[1] + ("/" + name + ".csv"));
        if (!file) return std::cout << "skipped: no table " << name << '\n', 77;
        if (std::string(std::istreambuf_iterator(file), {}) != (name[0] == 'c' ? mfma : wmma))
            return std::cout << "the emulator differs from " << name << '\n', 1;
    }
}
