//! Single-precision matrix products.
//!
//! Every output is summed in the order of the inner index, regardless of the tiling, the other rows
//! and the thread count. A photo's result is therefore independent of its batch.

use std::ops::Range;

use fearless_simd::{dispatch, f32x16, prelude::*};
use fearless_simd_macros::simd;
use rayon::prelude::*;

use crate::aligned::CacheLine;
use crate::math::{as_vectors, as_vectors_mut, load_vector};
use crate::{AlignedVec, LANES, Result, isa, pad_length, require};

const TILE_ROWS: usize = 6;
/// A packed block of `BLOCK_DEPTH` × `BLOCK_COLUMNS` values fits in the L2 cache.
const BLOCK_DEPTH: usize = 256;
const BLOCK_COLUMNS: usize = 256;
const BLOCK_ROWS: usize = 2 * BLOCK_COLUMNS;
/// A triangular product is split into strips. Narrow strips compute few values above the diagonal,
/// and tall ones amortise packing.
const STRIP_COLUMNS: usize = 128;
const STRIP_ROWS: usize = 1536;
/// This many rows of the left operand fit in the L2 cache together with a packed block.
const CACHED_ROWS: usize = 16 * TILE_ROWS;

/// A borrowed matrix with any strides.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    // Invariant: every (row, column) in range addresses an element of `values`.
    values: &'a [f32],
    row_count: usize,
    column_count: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Creates a view of row-major `values`. Fails unless they have the given shape.
    pub fn new(values: &'a [f32], row_count: usize, column_count: usize) -> Result<Self> {
        require!(
            row_count.checked_mul(column_count) == Some(values.len()),
            "a {row_count}×{column_count} matrix cannot have {} values",
            values.len()
        );
        Ok(Self {
            values,
            row_count,
            column_count,
            row_stride: column_count,
            column_stride: 1,
        })
    }

    /// Creates a row-major view with `column_count` columns, ignoring an incomplete last row.
    pub fn from_rows(values: &'a [f32], column_count: usize) -> Self {
        let row_count = values.len().checked_div(column_count).unwrap_or(0);
        Self {
            values,
            row_count,
            column_count,
            row_stride: column_count,
            column_stride: 1,
        }
    }

    /// The number of rows.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The number of columns.
    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// The element at (`row`, `column`).
    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.row_stride + column * self.column_stride]
    }

    /// The transpose, without copying.
    pub fn transpose(self) -> Self {
        Self {
            values: self.values,
            row_count: self.column_count,
            column_count: self.row_count,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    /// Returns a view of the submatrix `[rows, columns]`. Panics if a range is out of bounds.
    pub fn slice(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.row_count && columns.end <= self.column_count);
        let start = rows.start * self.row_stride + columns.start * self.column_stride;
        let values = &self.values[start.min(self.values.len())..];
        Self {
            values,
            row_count: rows.len(),
            column_count: columns.len(),
            ..self
        }
    }
}

/// The right operand of a product, laid out as panels of sixteen columns.
#[derive(Clone, Default)]
pub struct PackedMatrix {
    lines: Vec<CacheLine>,
    depth: usize,
    column_count: usize,
}

impl PackedMatrix {
    /// Copies `matrix` into the panel layout.
    pub fn new(matrix: Matrix) -> Self {
        let mut packed = Self::default();
        packed.repack(matrix);
        packed
    }

    fn repack(&mut self, matrix: Matrix) {
        (self.depth, self.column_count) = (matrix.row_count, matrix.column_count);
        self.lines.clear();
        for first_column in (0..matrix.column_count).step_by(LANES) {
            let width = LANES.min(matrix.column_count - first_column);
            self.lines.extend((0..matrix.row_count).map(|row| {
                if width == LANES && matrix.column_stride == 1 {
                    return CacheLine(
                        as_vectors(&matrix.values[row * matrix.row_stride + first_column..])[0],
                    );
                }
                let mut line = [0.0; LANES];
                for lane in 0..width {
                    line[lane] = matrix.get(row, first_column + lane);
                }
                CacheLine(line)
            }));
        }
    }

    /// The number of rows, which must equal the left operand's column count.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The number of columns, before padding.
    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Writes `left · self` to `output`, whose rows are zero-padded at the end to [`pad_length`].
    pub fn multiply(&self, left: Matrix, output: &mut [f32]) {
        dispatch!(isa::get_level(), simd => multiply_packed::<_, false>(simd, left, self, output));
    }

    /// Returns `left · self`, row-major and without padding.
    pub fn multiply_to_vec(&self, left: Matrix) -> Vec<f32> {
        let width = pad_length(self.column_count);
        let mut output = vec![0.0; left.row_count * width];
        self.multiply(left, &mut output);
        if width == self.column_count {
            return output;
        }
        let rows: Vec<_> = output
            .chunks(width)
            .map(|row| &row[..self.column_count])
            .collect();
        rows.concat()
    }

    /// Adds `left · self` to `output`, which has the layout of [`Self::multiply`].
    pub fn multiply_add(&self, left: Matrix, output: &mut [f32]) {
        dispatch!(isa::get_level(), simd => multiply_packed::<_, true>(simd, left, self, output));
    }
}

#[simd]
fn multiply_packed<S: Simd, const ACCUMULATE: bool>(
    simd: S,
    left: Matrix,
    right: &PackedMatrix,
    output: &mut [f32],
) {
    let panel_count = right.column_count.div_ceil(LANES);
    assert!(
        left.column_count == right.depth && output.len() >= left.row_count * panel_count * LANES
    );
    let output = as_vectors_mut(output);
    // Only AVX-512 has enough registers for more than one panel.
    let panels_per_tile = if S::f32s::LEN == LANES { 4 } else { 1 };
    for panel in (0..panel_count).step_by(panels_per_tile) {
        for row in (0..left.row_count).step_by(TILE_ROWS) {
            let output = &mut output[row * panel_count + panel..];
            match panels_per_tile.min(panel_count - panel) {
                1 => multiply_tile::<S, 1, ACCUMULATE>(simd, left, row, right, panel, output),
                2 => multiply_tile::<S, 2, ACCUMULATE>(simd, left, row, right, panel, output),
                3 => multiply_tile::<S, 3, ACCUMULATE>(simd, left, row, right, panel, output),
                _ => multiply_tile::<S, 4, ACCUMULATE>(simd, left, row, right, panel, output),
            }
        }
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn multiply_tile<S: Simd, const PANELS: usize, const ACCUMULATE: bool>(
    simd: S,
    left: Matrix,
    first_row: usize,
    right: &PackedMatrix,
    first_panel: usize,
    output: &mut [[f32; LANES]],
) {
    let (depth, output_stride) = (right.depth, right.column_count.div_ceil(LANES));
    let lines = &right.lines[first_panel * depth..][..PANELS * depth];
    let height = TILE_ROWS.min(left.row_count - first_row);
    let mut row_offsets = [0; TILE_ROWS];
    let mut sums = [[f32x16::splat(simd, 0.0); PANELS]; TILE_ROWS];
    for row in 0..TILE_ROWS {
        // A partial tile repeats its last row, and discards the duplicates when it stores.
        let source_row = row.min(height - 1);
        row_offsets[row] = (first_row + source_row) * left.row_stride;
        if ACCUMULATE {
            for panel in 0..PANELS {
                sums[row][panel] = load_vector(simd, &output[source_row * output_stride + panel]);
            }
        }
    }
    for inner in 0..depth {
        let mut columns = [f32x16::splat(simd, 0.0); PANELS];
        for panel in 0..PANELS {
            // SAFETY: `lines` holds `PANELS * depth` lines.
            columns[panel] = load_vector(simd, unsafe {
                &lines.get_unchecked(panel * depth + inner).0
            });
        }
        for row in 0..TILE_ROWS {
            let index = row_offsets[row] + inner * left.column_stride;
            // SAFETY: the row is in range, and `multiply_packed` checked that
            // `depth == left.column_count`.
            let value = f32x16::splat(simd, unsafe { *left.values.get_unchecked(index) });
            for panel in 0..PANELS {
                sums[row][panel] = columns[panel].mul_add(value, sums[row][panel]);
            }
        }
    }
    for row in 0..TILE_ROWS {
        if row < height {
            for panel in 0..PANELS {
                sums[row][panel].store_slice(&mut output[row * output_stride + panel]);
            }
        }
    }
}

/// Returns `left · right`, row-major, computed on the current rayon pool.
pub fn matmul(left: Matrix, right: Matrix) -> Result<Vec<f32>> {
    require!(
        left.column_count == right.row_count,
        "cannot multiply a matrix of {} columns by a matrix of {} rows",
        left.column_count,
        right.row_count
    );
    let mut product = vec![0.0; left.row_count * right.column_count];
    let blocks = split_range(0..left.row_count, BLOCK_ROWS).flat_map(|rows| {
        split_range(0..right.column_count, BLOCK_COLUMNS)
            .map(move |columns| (rows.clone(), columns))
    });
    add_blocks(left, right, blocks.collect(), &mut product);
    Ok(product)
}

/// Returns `rows · rowsᵀ`, with about half the operations of [`matmul`].
pub fn compute_gram(rows: Matrix) -> Vec<f32> {
    let mut product = vec![0.0; rows.row_count * rows.row_count];
    add_lower_gram(rows, &mut product);
    mirror_lower_triangle(&mut product);
    product
}

/// Adds `rows · rowsᵀ` to the lower triangle of `square`. Some values above the diagonal also
/// change.
pub fn add_lower_gram(rows: Matrix, square: &mut [f32]) {
    let strips = split_range(0..rows.row_count, STRIP_COLUMNS).flat_map(|columns| {
        split_range(columns.start..rows.row_count, STRIP_ROWS)
            .map(move |rows| (rows, columns.clone()))
    });
    add_blocks(rows, rows.transpose(), strips.collect(), square);
}

/// Copies the lower triangle of a square matrix over the upper one.
pub fn mirror_lower_triangle(square: &mut [f32]) {
    let size = square.len().isqrt();
    // Strips of one cache line keep the column-wise writes in cache.
    for columns in split_range(0..size, LANES) {
        for row in columns.start..size {
            for column in columns.start..columns.end.min(row) {
                square[column * size + row] = square[row * size + column];
            }
        }
    }
}

/// Splits `range` into consecutive ranges of at most `max_length` elements.
pub fn split_range(
    range: Range<usize>,
    max_length: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range
        .step_by(max_length)
        .map(move |start| start..end.min(start + max_length))
}

/// Adds `blocks` of `left · right` to `product`. Each block is a row range and a column range.
fn add_blocks(
    left: Matrix,
    right: Matrix,
    blocks: Vec<(Range<usize>, Range<usize>)>,
    product: &mut [f32],
) {
    let product = std::sync::Mutex::new(product);
    blocks
        .into_par_iter()
        .with_max_len(1)
        .for_each(|(rows, columns)| {
            let stride = pad_length(columns.len());
            let mut block = AlignedVec::zeros(rows.len() * stride);
            let mut packed = PackedMatrix::default();
            for depth_range in split_range(0..left.column_count, BLOCK_DEPTH) {
                packed.repack(right.slice(depth_range.clone(), columns.clone()));
                let row_groups = block.chunks_mut(CACHED_ROWS * stride);
                for (group_rows, sums) in split_range(rows.clone(), CACHED_ROWS).zip(row_groups) {
                    packed.multiply_add(left.slice(group_rows, depth_range.clone()), sums);
                }
            }
            let mut product = product
                .lock()
                .expect("no thread panics while holding the lock");
            for (row, values) in rows.zip(block.chunks_exact(stride)) {
                let sums = &mut product[row * right.column_count..][columns.clone()];
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += value);
            }
        });
}
