// Applies the headers' operations to arrays: `probe NAME` reads its operands from stdin and writes results to stdout.
// It is a program and not a library so that an emulator can run it.
#include <burnish/kernel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

using namespace burnish;

// Every array ends at a page that cannot be touched, so that going past its end is a crash.
template <class T> T* fenced(int64_t count) {
    size_t page = 1 << 16, bytes = count * sizeof(T), size = (bytes + page - 1) / page * page;
    char* start = (char*)mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + size, page, PROT_NONE);
    return (T*)(start + size - bytes);
}

template <class T> T* input(int64_t count) {
    T* array = fenced<T>(count);
    if (fread(array, sizeof(T), count, stdin) != size_t(count)) exit(3);
    return array;
}

int64_t number() { return *input<int64_t>(1); }

// Writes f's results twice: from vectors, then from scalars.
template <class Out, class F, class... In> void apply(int64_t n, F f, In*... in) {
    Out* out = fenced<Out>(n);
    for (int64_t i = 0; i < n; i += LANES) store(out + i, f(load(in + i, n - i)...), n - i);
    fwrite(out, sizeof(Out), n, stdout);
    for (int64_t i = 0; i < n; i++) put(out + i, f(get(in + i)...));
    fwrite(out, sizeof(Out), n, stdout);
}

template <class In, class Out, class F> void unary(F f) {
    int64_t n = number();
    apply<Out>(n, f, input<In>(n));
}

template <class In, class Out, class F> void binary(F f) {
    int64_t n = number();
    In* a = input<In>(n);
    apply<Out>(n, f, a, input<In>(n));
}

// Gathers at the offsets, then scatters what it got to the same offsets. A negative offset is off.
template <class S> void indirect() {
    int64_t n = number();
    S *table = input<S>(n), *gathered = fenced<S>(n), *scattered = fenced<S>(n);
    int64_t* offsets = input<int64_t>(n);
    for (int64_t i = 0; i < n; i += LANES) {
        auto at = load(offsets + i, n - i);
        mask on = le(splat(int64_t(0)), at) & first(n - i);
        store(gathered + i, gather(table, at, on), n - i);
        scatter(scattered, at, load(gathered + i, n - i), on);
    }
    fwrite(gathered, sizeof(S), n, stdout);
    fwrite(scattered, sizeof(S), n, stdout);
}

void lanes() {
    auto show = [](auto v) {
        for (int i = 0; i < LANES; i++) printf("%d ", int(lane(v, i)));
        puts("");
    };
    show(iota()), show(rotate<1>(iota())), show(rotate<LANES / 2>(to<float>(iota()))), show(rotate<1>(first(1)));
    show(first(-(int64_t(1) << 32) + 2)), show(first(3)), show(first(int64_t(1) << 32));
    show(load(fenced<float>(0), -3)), show(load(fenced<bf16>(0), 0)), show(splat(true));
    show(generate([](int i) { return int32_t(any(eq(iota(), splat(int64_t(i))))); }));
    show(splat(any(first(0))));
    float total = 1;
    atomic_add(&total, 2);
    show(splat(total));
}

void product() {
    int64_t rows = number(), columns = number(), depth = number(), accumulate = number();
    int64_t width = (columns + PANEL - 1) / PANEL * PANEL;
    float *a = input<float>(rows * depth), *b = input<float>(depth * columns), *c = fenced<float>(rows * width);
    float* packed = fenced<float>(depth * width);
    for (int k = 0; k < depth; k++)
        for (int n = 0; n < columns; n++) packed[(n / PANEL * depth + k) * PANEL + n % PANEL] = b[k * columns + n];
    for (int i = 0; i < rows * width; i++) c[i] = 100;
    dot<128, 256>(c, width, a, depth, packed, depth * PANEL, rows, columns, depth, accumulate);
    for (int i = 0; i < rows; i++) fwrite(c + i * width, sizeof(float), columns, stdout);
}

// Takes so many lanes of elements apart by their phases, and puts them together again, twice.
template <int STEP, class S> BURNISH_INLINE void strided(const S* source, int count) {
    S *from = fenced<S>(STEP * count), *all = fenced<S>(STEP * count), *some = fenced<S>(STEP * count - 1);
    memcpy(from, source, sizeof(S) * STEP * count);
    Loaded<S> parts[STEP];
    mask on[STEP];
    for (int i = 0; i < STEP; i++) {
        parts[i] = load_every_of<STEP>(from + i, count);
        on[i] = first(count - (i == STEP - 1));
    }
    interleave(all, parts, count), interleave(some, parts, on);
    fwrite(all, sizeof(S), STEP * count, stdout), fwrite(some, sizeof(S), STEP * count - 1, stdout);
}

// For each count: first as one that the compiler cannot know, and then as a constant, which takes other moves.
template <int STEP, class S, int... LESS> void strided(Indices<LESS...>) {
    S* source = input<S>(STEP * LANES);
    for (volatile int count = 1; count <= LANES; count = count + 1) strided<STEP>(source, count);
    (strided<STEP>(source, LESS + 1), ...);
}
template <int STEP, class S> void strided() { strided<STEP, S>(AllLanes{}); }

// A convolution of one channel in one dimension.
template <int ROWS, int TAPS> void convolution() {
    constexpr int PITCH = 256;
    int64_t length = number(), results = length - TAPS + 1;
    float *weights = input<float>(ROWS * TAPS), *pixels = input<float>(length), *sums = fenced<float>(ROWS * PITCH);
    Terms<TAPS> terms;
    Strips<PITCH / LANES> strips;
    for (int tap = 0; tap < TAPS; tap++) terms.add(tap, tap);
    strips.add(0, 0, results);
    slide<ROWS, PITCH, TAPS>(sums, weights, pixels, length, ROWS, strips, terms, false);
    for (int row = 0; row < ROWS; row++) fwrite(sums + row * PITCH, sizeof(float), results, stdout);
}

#define CASE(NAME, ...) \
    if (!strcmp(arguments[1], NAME)) return (__VA_ARGS__), 0;
#define UNARY(F, In, Out) CASE(#F " " #In, unary<In, Out>([](auto x) { return F(x); }))
#define BINARY(F, In, Out) CASE(#F " " #In, binary<In, Out>([](auto x, auto y) { return F(x, y); }))
#define FLOAT(F) UNARY(F, float, float)
#define NUMBER(T)                                                                                               \
    BINARY(lt, T, bool) BINARY(le, T, bool) BINARY(eq, T, bool) BINARY(ne, T, bool) BINARY(maximum, T, T)       \
    BINARY(minimum, T, T) UNARY(abs_, T, T) UNARY(from_bool<T>, bool, T)                                        \
    UNARY(to<float>, T, float) UNARY(to<int32_t>, T, int32_t) UNARY(to<int64_t>, T, int64_t)
#define INTEGER(T)                                                                                              \
    BINARY(trunc_div, T, T) BINARY(trunc_mod, T, T) BINARY(shift_left, T, T) BINARY(shift_right, T, T)
#define STORAGE(S, T)                                                                                           \
    CASE("load " #S, unary<S, T>([](auto x) { return x; })) CASE("store " #S, unary<T, S>([](auto x) { return x; })) \
    UNARY(narrow<S>, T, T) CASE("indirect " #S, indirect<S>())

int main(int, char** arguments) {
    FLOAT(sqrt_) FLOAT(floor_) FLOAT(ceil_) FLOAT(trunc_) FLOAT(round_) FLOAT(sin_) FLOAT(cos_)
    FLOAT(exp_) FLOAT(fade_) FLOAT(expm1_) FLOAT(log_) FLOAT(log1p_) FLOAT(tanh_) FLOAT(erf_)
    BINARY(pow_, float, float) BINARY(fmod_, float, float) UNARY(logical_not, bool, bool)
    NUMBER(float) NUMBER(int32_t) NUMBER(int64_t) INTEGER(int32_t) INTEGER(int64_t)
    STORAGE(bf16, float) STORAGE(f16, float) STORAGE(int8_t, int32_t) STORAGE(uint8_t, int32_t)
    STORAGE(int16_t, int32_t)
    CASE("indirect float", indirect<float>()) CASE("indirect int64_t", indirect<int64_t>())
    CASE("indirect bool", indirect<bool>()) CASE("lanes", lanes()) CASE("dot", product())
    CASE("strided 2 float", strided<2, float>()) CASE("strided 3 float", strided<3, float>())
    CASE("strided 4 bf16", strided<4, bf16>()) CASE("strided 2 int64_t", strided<2, int64_t>())
    CASE("slide 1 3", convolution<1, 3>()) CASE("slide 15 200", convolution<15, 200>())
    return 4;
}
