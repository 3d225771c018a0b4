// All that a C++ kernel may use. One source serves AVX-512, AVX2, NEON and SSE2, under GCC and Clang.
//
// Every operation takes either scalars or vectors of one compute type, and gives the same result for both.
// A kernel must build in a fraction of a second, so nothing here includes <immintrin.h>, <cmath> or the STL.
#pragma once

#include "dot.h"
#include "math.h"
#include "memory.h"
#include "slide.h"
#include "strided.h"
#include "tile.h"
#include "vector.h"
