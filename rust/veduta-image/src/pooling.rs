//! Pools per-pixel filter responses into cells, under a triangular window.
//!
//! Responses are integers within ±1,023, so a column's weighted sum fits 16 bits and a cell's sum
//! is exact. A cell's eight rows are two blocks of four, over which the weights rise as 1, 3, 5, 7
//! and fall again. For one block, with the running sums s = Σr and t = Σs, the falling sum is
//! 2t − s, and the rising sum is 8s minus the falling sum.

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::isa;

use crate::{CellGrid, ImageView};

/// The side of a cell in pixels.
const CELL_SIZE: usize = 4;
const RISING_WEIGHTS: [i16; CELL_SIZE] = [1, 3, 5, 7];
/// The sum of the window's weights.
const WINDOW_WEIGHT_SUM: f32 = 1024.0;
/// The number of pixels under one vector of cells, on the widest instruction set.
const MAX_VECTOR_SPAN: usize = 64;

/// A per-pixel filter bank, evaluated in groups of `GROUP_SIZE` responses that fit in registers.
pub(crate) trait ResponseFilter<const GROUP_SIZE: usize> {
    fn group_count(&self) -> usize;

    fn compute_responses<S: Simd>(
        &self,
        pixels: PixelVector<S>,
        group: usize,
    ) -> [S::i16s; GROUP_SIZE];

    /// Writes the channels of a vector of cells that derive from the mean responses of `group`.
    fn write_channels<S: Simd>(
        &self,
        means: [S::f32s; GROUP_SIZE],
        group: usize,
        cell: &mut [S::f32s],
    );
}

/// An image as 16-bit planes, with a one-pixel border that replicates the edges. Each row holds
/// one line of every plane, consecutively.
pub(crate) struct PaddedPlanes {
    values: Vec<i16>,
    width: usize,
    height: usize,
    plane_count: usize,
}

impl PaddedPlanes {
    pub fn from_luma(image: ImageView) -> Self {
        let luma = (image.channels() > 1).then(|| image.to_luma());
        let image = luma.as_ref().map_or(image, |luma| luma.view());
        dispatch!(isa::get_level(), simd => convert_to_planes(simd, image, |[grey]| [grey]))
    }

    /// The planes R + G + B − 384, R − G, and R + G − 2B.
    pub fn from_opponent_colours(image: ImageView) -> Self {
        let mix_channels = |[red, green, blue]: [i16; 3]| {
            [
                red + green + blue - 384,
                red - green,
                red + green - 2 * blue,
            ]
        };
        match image.channels() {
            1 => {
                dispatch!(isa::get_level(), simd =>
                    convert_to_planes(simd, image, |[grey]| mix_channels([grey; 3])))
            }
            _ => dispatch!(isa::get_level(), simd => convert_to_planes(simd, image, mix_channels)),
        }
    }

    fn compute_stride(width: usize) -> usize {
        width.next_multiple_of(MAX_VECTOR_SPAN) + 2
    }
}

#[simd]
fn convert_to_planes<S: Simd, const CHANNELS: usize, const PLANES: usize>(
    _: S,
    image: ImageView,
    mix_channels: impl Fn([i16; CHANNELS]) -> [i16; PLANES],
) -> PaddedPlanes {
    let (width, height) = (image.width(), image.height());
    let stride = PaddedPlanes::compute_stride(width);
    let mut values = vec![0; (height + 2) * PLANES * stride];
    for (y, row) in values.chunks_exact_mut(PLANES * stride).enumerate() {
        let pixels = &image.row(y.clamp(1, height) - 1).as_chunks::<CHANNELS>().0[..width];
        let mut lines = row.chunks_exact_mut(stride);
        let lines: [&mut [i16]; PLANES] = std::array::from_fn(|_| {
            &mut lines.next().expect("a row has one line per plane")[1..=width]
        });
        for x in 0..width {
            let mut pixel = [0; CHANNELS];
            for channel in 0..CHANNELS {
                pixel[channel] = pixels[x][channel].into();
            }
            let mixed = mix_channels(pixel);
            for plane in 0..PLANES {
                lines[plane][x] = mixed[plane];
            }
        }
        for line in row.chunks_exact_mut(stride) {
            (line[0], line[width + 1]) = (line[1], line[width]);
        }
    }
    PaddedPlanes {
        values,
        width,
        height,
        plane_count: PLANES,
    }
}

/// The position of one SIMD vector of consecutive pixels in [`PaddedPlanes`].
#[derive(Clone, Copy)]
pub(crate) struct PixelVector<'a, S: Simd> {
    simd: S,
    values: &'a [i16],
    offset: usize,
    plane_stride: usize,
    row_stride: usize,
}

impl<S: Simd> PixelVector<'_, S> {
    /// Loads the pixels of `plane`, shifted by `dx` and `dy` in −1..=1.
    #[inline(always)]
    pub fn load_shifted(self, plane: usize, dx: isize, dy: isize) -> S::i16s {
        let offset = (self.offset + plane * self.plane_stride)
            .wrapping_add_signed(dx + dy * self.row_stride as isize);
        S::i16s::from_slice(self.simd, &self.values[offset..][..S::i16s::LEN])
    }
}

#[simd]
pub(crate) fn pool_responses<
    S: Simd,
    R: ResponseFilter<GROUP_SIZE>,
    const GROUP_SIZE: usize,
    const CHANNELS: usize,
>(
    simd: S,
    planes: &PaddedPlanes,
    filter: &R,
) -> CellGrid {
    let PaddedPlanes { width, height, .. } = *planes;
    let (rows, columns, lane_count) = (height / CELL_SIZE, width / CELL_SIZE, S::i16s::LEN);
    let (vector_count, plane_stride) = (
        width.div_ceil(lane_count),
        PaddedPlanes::compute_stride(width),
    );
    let (row_stride, zero) = (planes.plane_count * plane_stride, S::i16s::splat(simd, 0));
    let mut cells = Vec::with_capacity(rows * columns);
    // `rising_sums` holds the upper-half column sums of the next cell row, and `lines` the complete
    // column sums of the current one.
    let mut rising_sums = vec![[zero; GROUP_SIZE]; filter.group_count() * vector_count];
    let line_length = width.next_multiple_of(MAX_VECTOR_SPAN) + MAX_VECTOR_SPAN;
    let mut lines = vec![0; filter.group_count() * GROUP_SIZE * line_length];
    for lower_cell_row in 0..=rows {
        for (group, lines) in lines.chunks_exact_mut(GROUP_SIZE * line_length).enumerate() {
            for (vector, rising_sums) in rising_sums[group * vector_count..][..vector_count]
                .iter_mut()
                .enumerate()
            {
                let (mut sums, mut sums_of_sums) = ([zero; GROUP_SIZE], [zero; GROUP_SIZE]);
                for phase in 0..CELL_SIZE {
                    let y = (lower_cell_row * CELL_SIZE + phase)
                        .saturating_sub(CELL_SIZE / 2)
                        .min(height - 1);
                    let offset = (y + 1) * row_stride + 1 + vector * lane_count;
                    let pixels = PixelVector {
                        simd,
                        values: &planes.values,
                        offset,
                        plane_stride,
                        row_stride,
                    };
                    let pixel_responses = filter.compute_responses(pixels, group);
                    for response in 0..GROUP_SIZE {
                        sums[response] += pixel_responses[response];
                        sums_of_sums[response] += sums[response];
                    }
                }
                for response in 0..GROUP_SIZE {
                    let falling = (sums_of_sums[response] << 1) - sums[response];
                    let start = response * line_length + MAX_VECTOR_SPAN / 2 + vector * lane_count;
                    (rising_sums[response] + falling)
                        .store_slice(&mut lines[start..][..lane_count]);
                    rising_sums[response] = (sums[response] << 3) - falling;
                }
            }
        }
        if lower_cell_row == 0 {
            continue;
        }
        for line in lines.chunks_exact_mut(line_length) {
            let line = &mut line[MAX_VECTOR_SPAN / 2 - 2..][..width + 4];
            (line[0], line[1]) = (line[2], line[2]);
            (line[width + 2], line[width + 3]) = (line[width + 1], line[width + 1]);
        }
        for first_column in (0..columns).step_by(S::f32s::LEN) {
            let mut cell = [S::f32s::splat(simd, 0.0); CHANNELS];
            for (group, lines) in lines.chunks_exact(GROUP_SIZE * line_length).enumerate() {
                let mut means = [cell[0]; GROUP_SIZE];
                for response in 0..GROUP_SIZE {
                    means[response] = pool_columns(
                        simd,
                        &lines[response * line_length + MAX_VECTOR_SPAN / 2 - 2
                            + first_column * CELL_SIZE..],
                    );
                }
                filter.write_channels::<S>(means, group, &mut cell);
            }
            let start = cells.len();
            cells.resize(
                start + S::f32s::LEN.min(columns - first_column),
                [0.0; CHANNELS],
            );
            for (lane, values) in cells[start..].iter_mut().enumerate() {
                for channel in 0..CHANNELS {
                    values[channel] = cell[channel].as_slice()[lane];
                }
            }
        }
    }
    let step = [width, height].map(|side| CELL_SIZE as f32 / side as f32);
    CellGrid::with_zero_origin(cells.into_flattened(), [rows, columns, CHANNELS], step)
}

/// Returns the means of a vector of cells. `column_sums` starts at the first cell's window.
#[inline(always)]
fn pool_columns<S: Simd>(simd: S, column_sums: &[i16]) -> S::f32s {
    let lane_count = S::i16s::LEN;
    let column_sums = &column_sums[..2 * lane_count + CELL_SIZE];
    let rising_weights = S::i16s::from_fn(simd, |lane| RISING_WEIGHTS[lane % CELL_SIZE]);
    let falling_weights = S::i16s::from_fn(simd, |lane| {
        RISING_WEIGHTS[CELL_SIZE - 1 - lane % CELL_SIZE]
    });
    let mut pairs = [S::i32s::splat(simd, 0); 2];
    for half in 0..2 {
        let left = S::i16s::from_slice(simd, &column_sums[half * lane_count..][..lane_count]);
        let right = S::i16s::from_slice(
            simd,
            &column_sums[half * lane_count + CELL_SIZE..][..lane_count],
        );
        pairs[half] =
            left.pairwise_dot_product(rising_weights) + right.pairwise_dot_product(falling_weights);
    }
    let (even, odd) = pairs[0].deinterleave(pairs[1]);
    (even + odd).to_float::<S::f32s>() * (1.0 / WINDOW_WEIGHT_SUM)
}
