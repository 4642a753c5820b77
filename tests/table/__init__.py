"""One record per op. A record added to OPS gets every generic suite in tests/ops."""

from tests.table.attention import ATTENTION
from tests.table.batch_norm import BATCH_NORM
from tests.table.border import BORDER_ALIGN, BORDER_SAMPLE
from tests.table.cast import CAST
from tests.table.concat import CONCAT
from tests.table.conv import CONV
from tests.table.cross import CROSS
from tests.table.elementwise import CELU, LEAKY_RELU, RELU
from tests.table.gemm import GEMM
from tests.table.im2col import COL2IM, IM2COL
from tests.table.round import ROUND
from tests.table.softmax import SOFTMAX

OPS = {
    op.name: op
    for op in (
        RELU,
        LEAKY_RELU,
        CELU,
        SOFTMAX,
        CAST,
        ROUND,
        CROSS,
        CONCAT,
        BATCH_NORM,
        GEMM,
        CONV,
        ATTENTION,
        IM2COL,
        COL2IM,
        BORDER_SAMPLE,
        BORDER_ALIGN,
    )
}
