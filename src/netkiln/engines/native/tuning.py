"""Every threshold of the native compiler, with its reason. Cycles are the cost model's guess."""

KIB = 1024

# Sizes of arrays
LARGEST_EXACT_SIZE = 4  # up to here each size needs tiles, and so code, of its own
NEGLIGIBLE_BYTES = 4 * KIB  # a smaller buffer is not worth waiting for, or overwriting
FIRST_CACHE_BYTES = 16 * KIB  # the part of the first-level cache that one operand may fill
STREAMED_BYTES = 512 * KIB  # a larger operand comes from beyond the second-level cache
FAR_BYTES = KIB  # cache lines this far apart collide, and hardware does not prefetch them
ALIASING_BYTES = KIB  # rows a multiple of this apart compete for a few sets of the cache

# Lowering and fusion
MAX_INLINE_DEPTH = 24  # a deeper value gets a buffer, as expressions are built by recursion
MAX_UNROLLED_TAPS = 9  # pooling up to 3x3 becomes one expression, which can fuse
MAX_SCATTERED_TERMS = 2**16  # added one by one in float32, more could be off by a thousandth
MAX_EXPRESSIONS, MAX_DEPTH = 240, 100  # larger kernels spill registers and compile slowly

# Distances as products. What a pair and a point cost besides must not eat up the gain.
CANCELLATION = 1 / 8  # a squared distance below this share of the squared norms would lose 3 bits
TERMS_A_PAIR, PAIRS_A_POINT, WORTH_EXPANDING = 40, 48, 2**20
SAMPLED_POINTS, CROWDED = 32, 1 / 40  # mending a larger share of the pairs eats up the gain
RARE_SHARE = 1 / 8  # of the dense work, as a guess at that of a sum whose terms seldom count

# Tables of all pairs of rows
PAIRS_BYTES = 128 * KIB  # a smaller table stays in cache whole
LARGE_PAIRS_BYTES = 4096 * KIB  # a larger one is cut into blocks however they fit
PAIRS_GROWTH = 2  # times its operands' size; up to there, making it again costs what it saves
PAIRS_ROWS = 64  # in a block, as four whole vectors; fewer would reread the columns too often
MAX_REMAKINGS = 3  # loops that each make the table anew

# A kernel's gradient behind max pooling, by the elements of the patch that each winner multiplies
MAX_SELECTED_PATCH = 32  # selecting saves no arithmetic, but an array that a first layer waits for
MIN_GATHERED_TERMS = 256  # those of a whole window must repay looking up its winner
WORTH_GATHERING = 4  # places for each winner; fewer do not make up for a load in each term

# Groups of points
MAX_POOLED_TERMS = 200  # a longer sum gains nothing if a pooling joins it
# Beside the direct work, Winograd's transforms cost these over the channels, filters and groups.
WINOGRAD_EXTRAS, WORTH_WINOGRAD = (3, 14, 16), 0.85
WINOGRAD_BYTES, MAX_WINOGRAD_BYTES = 2048 * KIB, 8192 * KIB  # at a time, and for one example
MAX_WINOGRAD_CHANNELS = 256  # the panels of more would be too narrow

# Chains of kernels
BLOCK_ROWS = 256  # each block reads all the weights, and leaves its own gradients
LEAST_CHAINED_ROWS = 128  # fewer gain less from a second core than their weights take to reach it
LEAST_BLOCK_EXAMPLES = 8  # so that blocks differ little in size
CHAIN_CYCLES = 30_000  # beside its longest kernel; less does not repay combining the blocks
MAX_CHAIN_GAP = 16  # items to look through for its next kernel, which bounds the time to plan

# Splitting reductions, in terms
MAX_TERMS, CHUNK_TERMS = 2048, 768  # a longer sum outgrows the cache, and is cut to this length
OUTER_PRODUCT_TERMS = 256  # in a weight's gradient each term takes cache lines of its own
MIN_CHUNK_TERMS = 128  # shorter chunks cost too much to combine
FEW_OUTPUTS, WORTH_SPLITTING = 512, 2**20  # much work for few outputs is parallel only by chunks
GATHERED_BYTES = 128 * KIB  # of one row of each window that a chunk picks its terms from
MIN_GATHERED_CHUNK = 32  # shorter ones cost more to add up than the cache saves
ENOUGH_CHUNKS = 16  # to keep the threads busy
MANY_OUTPUTS = 2**17  # one chunk then keeps all threads busy, and partial results would be large
FEW_ROWS = 16  # so few examples wait for a large matrix to arrive, not for the arithmetic

# Register tiles and cache blocks
MAX_TILE_ROWS, MAX_TILE_VECTORS = 12, 8  # they bound the search for a tile
MAX_ROW_POINTERS = 8  # rows that do not lie a fixed distance apart each take a general register
MAX_BLOCK, MAX_ELEMENTWISE_BLOCK = 512, 1024  # columns; wider blocks leave threads too few units
MIN_GROUP_ROWS, MAX_GROUPS = 128, 16  # each group of rows packs the panels again
LARGE_CYCLES, ENOUGH_UNITS = 100_000, 16  # a large kernel has units enough to balance the threads
MIN_STRIP_TERMS, STRIP_BYTES = 64, 96 * KIB  # fewer terms stay in cache; larger copies would not
MIN_PREFETCH_TERMS = 16  # a shorter reduction ends before a prefetch for its epilogue arrives
PREFETCH_TERMS, PREFETCH_BYTES = 8, 256  # how far packing and tiles look ahead, to hide latency
MAX_KEPT_BYTES = 16 * KIB * KIB  # more weights come from memory however they lie, so get no copy
MAX_IDLE_BYTES = 128 * KIB * KIB  # of one program's workspaces that hold such copies
WORTH_KEEPING = 1_500  # cycles of work on weights alone; asking whether they changed takes as long
WORTH_SKIPPING, SKIPPED_ROW_BYTES = 128 * KIB, 256  # less is read faster than zeros are looked for

# Unrolling
WORTH_UNROLLING = 10_000  # cycles; a shorter kernel does not repay the compile time
LONG_CHAIN = 24  # instructions that each wait for the last, as a polynomial's do
LONG_LOOP = 32  # terms; a shorter loop is unrolled so that none is left over
STRIP_UNROLL = 4  # copying one term is so little work that the loop's counter shows
LONG_BODY = 100  # instructions; beside so many, the work on a loop's addresses does not show
LINES_A_MODULE, MODULE_GROWTH = 1000, 16  # LLVM starts early, and its setup for each stays small
ITEMS_A_DRIVER = 64  # allocating a function's registers takes quadratic time

# Threads, in cycles. Handing out a kernel takes a microsecond, and moving its data some more.
PARALLEL_PROGRAM = 150_000  # a shorter program does not repay waking the pool
PARALLEL_STREAM = 20_000  # but a product with one row moves almost nothing, and gains a cache
PARALLEL_KERNEL, PARALLEL_LOOP_STEP = 8_000, 20_000  # a loop hands out its kernels at each step
PIECE_CYCLES, LEAST_PIECE_CYCLES = 15_000, 3_000  # claiming a piece waits for all loads under way
MAX_PIECES = 64  # more add claims, and little balance
FORK_CYCLES, SHARING_CYCLES = 2_000, 6_000  # to hand out a job; and to spread its operands too
SCALING = 0.8  # n threads that share a small kernel are about n**0.8 times as fast
LONG_KERNEL = 1_000_000  # threads share a longer kernel well
CROSS_CORE_LATENCY, CROSS_CORE_BYTES = 200, 3  # another core's first line; then bytes in a cycle
FORK_MARGIN = 0.95  # forks keep more memory alive, so they must gain more than a guess is off by
MAX_STRANDS = 6  # the longest are tried on either side of a fork, in all combinations
PAUSES_BEFORE_YIELDING = 200  # a spinning worker may hold the core of the thread that it waits for
IDLE_ROUNDS_BEFORE_SLEEP = 2_000  # it outlasts the Python between two steps, since waking is slow

# The core that the cost model assumes
ARITHMETIC_PORTS = LOAD_PORTS = 2  # vector instructions of each kind in a cycle
LATENCY = 4.4  # of one accumulation, with slack: eight accumulators only just keep the ports busy
MATRIX_WORDS = 200  # pairs of words that a matrix unit multiplies in a cycle; 256 at best
LOOKUP = 4  # vector instructions, for the scalar ones that clamp an index and make its address
L2_BYTES = 18  # what the second-level cache delivers in a cycle
FAR_LINE = 5  # cycles for a line from beyond that cache, where no hardware prefetcher follows
