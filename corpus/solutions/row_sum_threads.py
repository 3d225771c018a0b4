"""Each of four C++ threads sums a part of every row."""

from _native import launch

SOURCE = """
#include <thread>
#include <vector>

KERNEL row_sum(const float* x, float* y, int rows, int columns) {
    std::vector<float> parts(4 * rows);
    std::vector<std::thread> threads;
    for (int part = 0; part < 4; part++)
        threads.emplace_back([=, &parts] {
            for (int row = 0; row < rows; row++)
                for (int i = columns * part / 4; i < columns * (part + 1) / 4; i++)
                    parts[part * rows + row] += x[row * columns + i];
        });
    auto join = [&] { for (auto& thread : threads) thread.join(); };
    auto combine = [&] {
        for (int row = 0; row < rows; row++)
            y[row] = parts[row] + parts[rows + row] + parts[2 * rows + row] + parts[3 * rows + row];
    };
    join(), combine();
}
"""


def run(x):
    y = x.new_empty(len(x))
    launch(SOURCE, "row_sum", x.contiguous(), y, *x.shape)
    return y
