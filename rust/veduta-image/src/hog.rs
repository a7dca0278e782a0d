//! Histograms of oriented gradients (Felzenszwalb et al. 2010), as VLFeat's UoCTTI variant.
//!
//! 1. Each interior pixel takes the gradient of its strongest colour plane, and votes its
//!    magnitude for the nearest of 18 directions: bin k points 20k° from +x towards +y (down).
//! 2. Votes are interpolated bilinearly among the four nearest cell centres, giving h₀…h₁₇.
//! 3. With gₖ = hₖ + hₖ₊₉, each of a cell's four 2×2 blocks (up-left, up-right, down-left,
//!    down-right) has the factor Nⱼ = (Σ_block Σₖ gₖ² + 10⁻⁴)^−½. Let c(z) = min(z, 0.2).
//! 4. Channels 0–17 are ½Σⱼ c(Nⱼhₖ), 18–26 are ½Σⱼ c(Nⱼgₖ), and 27–30 are Σₖ c(Nⱼgₖ)/√18.

use fearless_simd::{dispatch, f32x4, f32x16, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::{Result, isa, pad_length, require};

use crate::planes::{Neighbourhoods, RowWindow};
use crate::{CellGrid, ImageView};

/// The number of values per cell.
pub const CHANNELS: usize = 31;
const DIRECTION_COUNT: usize = 18;
const CLIP_THRESHOLD: f32 = 0.2;
/// Tangents of 10°, 30°, 50° and 70°, where the nearest direction changes.
const BIN_BOUNDARY_TANGENTS: [f32; 4] = [0.176_326_98, 0.577_350_26, 1.191_753_6, 2.747_477_4];

/// Returns the descriptor on a grid of `(side + cell_size/2) / cell_size` cells along each axis.
pub fn compute_hog(image: ImageView, cell_size: usize) -> Result<CellGrid> {
    compute_damped_hog(image, cell_size, 0.0)
}

/// [`compute_hog`] with (`noise` · cell area)² added to each block's energy, so that normalisation
/// does not amplify gradients of about `noise` grey levels, such as JPEG artefacts in a clear sky.
pub fn compute_damped_hog(image: ImageView, cell_size: usize, noise: f32) -> Result<CellGrid> {
    require!(
        (0.0..=255.0).contains(&noise),
        "noise is {noise}; use 0 to 255"
    );
    require!(
        (2..=4096).contains(&cell_size),
        "cell_size is {cell_size}; use 2 to 4096"
    );
    let [rows, columns] =
        [image.height(), image.width()].map(|side| (side + cell_size / 2) / cell_size);
    let mut cells = vec![0.0; rows * columns * CHANNELS];
    if !cells.is_empty() {
        match image.channels() {
            1 => {
                dispatch!(isa::get_level(), simd =>
                    accumulate_votes::<_, 1>(simd, image, cell_size, columns, &mut cells))
            }
            _ => {
                dispatch!(isa::get_level(), simd =>
                    accumulate_votes::<_, 3>(simd, image, cell_size, columns, &mut cells))
            }
        }
        let energy_floor = 1e-4 + (noise * (cell_size * cell_size) as f32).powi(2);
        dispatch!(isa::get_level(), simd =>
            normalise_blocks(simd, rows, columns, energy_floor, cells.as_chunks_mut().0));
    }
    let step = [image.width(), image.height()].map(|side| cell_size as f32 / side as f32);
    Ok(CellGrid::with_zero_origin(
        cells,
        [rows, columns, CHANNELS],
        step,
    ))
}

/// Returns the index of the first cell centre after `pixel`, and its interpolation weight.
fn locate_next_centre(pixel: usize, cell_size: usize) -> (usize, f32) {
    let (position, period) = (2 * pixel + 1 + cell_size, 2 * cell_size);
    (
        position / period,
        (position % period) as f32 / period as f32,
    )
}

/// Writes h to the first 18 channels of each of `cells`.
#[simd]
fn accumulate_votes<S: Simd, const PLANES: usize>(
    simd: S,
    image: ImageView,
    cell_size: usize,
    columns: usize,
    cells: &mut [f32],
) {
    let (width, height) = (image.width(), image.height());
    // Pixels between the same four centres use one accumulator per direction, which holds their
    // votes for all four cells, so that a vote is one vector addition.
    let mut accumulators = vec![[0.0f32; 4]; (columns + 2) * DIRECTION_COUNT];
    let accumulator_offsets: Vec<f32> = (0..pad_length(width))
        .map(|x| (locate_next_centre(x, cell_size).0 * DIRECTION_COUNT) as f32)
        .collect();
    let right_weights: Vec<f32> = (0..cell_size)
        .map(|x| locate_next_centre(x, cell_size).1)
        .collect();
    let (mut magnitudes, mut accumulator_indices) = (
        vec![0.0; pad_length(width) + cell_size],
        vec![0; pad_length(width) + cell_size],
    );
    let (mut completed_row, mut partial_row) = (
        vec![0.0; columns * DIRECTION_COUNT],
        vec![0.0; columns * DIRECTION_COUNT],
    );
    let mut window = RowWindow::<PLANES>::new(image);
    let mut cell_rows = cells.chunks_exact_mut(columns * CHANNELS);
    let mut y = 1;
    for lower_cell_row in 0..=cell_rows.len() {
        while y + 1 < height && locate_next_centre(y, cell_size).0 == lower_cell_row {
            window.move_to_row(y);
            quantise_orientations(
                simd,
                window.neighbourhoods(),
                &accumulator_offsets,
                &mut magnitudes,
                &mut accumulator_indices,
            );
            magnitudes[0] = 0.0;
            magnitudes[width - 1..].fill(0.0);
            let lower_weight = locate_next_centre(y, cell_size).1;
            let vertical_weights = f32x4::simd_from(
                simd,
                [
                    1.0 - lower_weight,
                    1.0 - lower_weight,
                    lower_weight,
                    lower_weight,
                ],
            );
            // Striding by `cell_size` avoids a store-to-load dependency between additions.
            for (phase, &right_weight) in right_weights.iter().enumerate() {
                let corner_weights = vertical_weights
                    * f32x4::simd_from(
                        simd,
                        [
                            1.0 - right_weight,
                            right_weight,
                            1.0 - right_weight,
                            right_weight,
                        ],
                    );
                let (accumulator_indices, magnitudes) =
                    (&accumulator_indices[..width], &magnitudes[..width]);
                let mut x = phase;
                while x < width {
                    let accumulator = &mut accumulators[accumulator_indices[x] as usize];
                    corner_weights
                        .mul_add(magnitudes[x], f32x4::from_slice(simd, accumulator))
                        .store_slice(accumulator);
                    x += cell_size;
                }
            }
            y += 1;
        }
        let value_count = partial_row.len();
        let (left_accumulators, right_accumulators) = (
            &accumulators[..value_count],
            &accumulators[DIRECTION_COUNT..][..value_count],
        );
        let (completed_row, partial_row) = (
            &mut completed_row[..value_count],
            &mut partial_row[..value_count],
        );
        for index in 0..value_count {
            completed_row[index] =
                partial_row[index] + left_accumulators[index][1] + right_accumulators[index][0];
            partial_row[index] = left_accumulators[index][3] + right_accumulators[index][2];
        }
        accumulators.fill([0.0; 4]);
        if let Some(row) = (lower_cell_row > 0).then(|| cell_rows.next()).flatten() {
            for (cell, votes) in row
                .as_chunks_mut::<CHANNELS>()
                .0
                .iter_mut()
                .zip(completed_row.as_chunks::<DIRECTION_COUNT>().0)
            {
                cell[..DIRECTION_COUNT].copy_from_slice(votes);
            }
        }
    }
}

/// Writes each pixel's gradient magnitude, and the index of its direction's accumulator.
#[inline(always)]
fn quantise_orientations<S: Simd, const PLANES: usize>(
    simd: S,
    pixels: Neighbourhoods<PLANES>,
    accumulator_offsets: &[f32],
    magnitudes: &mut [f32],
    accumulator_indices: &mut [i32],
) {
    let lane_count = S::f32s::LEN;
    let outputs = magnitudes
        .chunks_exact_mut(lane_count)
        .zip(accumulator_indices.chunks_exact_mut(lane_count));
    for (index, (accumulator_offsets, (magnitudes, accumulator_indices))) in accumulator_offsets
        .chunks_exact(lane_count)
        .zip(outputs)
        .enumerate()
    {
        let (mut gx, mut gy) = pixels.compute_gradient(simd, 0, index * lane_count);
        let mut squared_magnitude = gx.mul_add(gx, gy * gy);
        for plane in 1..PLANES {
            let (plane_gx, plane_gy) = pixels.compute_gradient(simd, plane, index * lane_count);
            let plane_squared_magnitude = plane_gx.mul_add(plane_gx, plane_gy * plane_gy);
            let is_stronger = plane_squared_magnitude.simd_gt(squared_magnitude);
            (gx, gy) = (
                is_stronger.select(plane_gx, gx),
                is_stronger.select(plane_gy, gy),
            );
            squared_magnitude = squared_magnitude.max(plane_squared_magnitude);
        }
        let mut bin = S::f32s::splat(simd, 0.0);
        for tangent in BIN_BOUNDARY_TANGENTS {
            bin = gy.abs().simd_gt(gx.abs() * tangent).select(bin + 1.0, bin);
        }
        // Upward gradients are rotated by 180°. Vertical ones then fall in bin 4 or 13.
        let is_upward = gy.simd_lt(0.0);
        bin = is_upward
            .select(-gx, gx)
            .simd_lt(0.0)
            .select(-bin + 9.0, bin);
        bin = is_upward.select(bin + 9.0, bin);
        bin = bin.simd_gt(17.5).select(S::f32s::splat(simd, 0.0), bin);
        squared_magnitude.sqrt().store_slice(magnitudes);
        (bin + S::f32s::from_slice(simd, accumulator_offsets))
            .to_int::<S::i32s>()
            .store_slice(accumulator_indices);
    }
}

#[simd]
fn normalise_blocks<S: Simd>(
    simd: S,
    rows: usize,
    columns: usize,
    energy_floor: f32,
    cells: &mut [[f32; CHANNELS]],
) {
    // `energies` has a one-cell border that replicates the edge cells.
    let stride = columns + 2;
    let mut energies = vec![0.0f32; (rows + 2) * stride];
    for (cells, energies) in cells
        .chunks_exact_mut(columns)
        .zip(energies[stride..].chunks_exact_mut(stride))
    {
        for (cell, energy) in cells.iter_mut().zip(&mut energies[1..]) {
            let mut sum = 0.0;
            for bin in 0..9 {
                cell[18 + bin] = cell[bin] + cell[9 + bin];
                sum += cell[18 + bin] * cell[18 + bin];
            }
            *energy = sum;
        }
        (energies[0], energies[columns + 1]) = (energies[1], energies[columns]);
    }
    energies.copy_within(stride..2 * stride, 0);
    energies.copy_within(rows * stride..(rows + 1) * stride, (rows + 1) * stride);

    let block_count = (rows + 1) * stride - 1;
    let mut factors = vec![0.0; block_count];
    let (upper, lower) = (
        &energies[..=block_count],
        &energies[stride..][..=block_count],
    );
    for index in 0..block_count {
        factors[index] = 1.0
            / (upper[index] + upper[index + 1] + lower[index] + lower[index + 1] + energy_floor)
                .sqrt();
    }

    for (row, cells) in cells.chunks_exact_mut(columns).enumerate() {
        let (upper, lower) = (
            factors[row * stride..].windows(2),
            factors[(row + 1) * stride..].windows(2),
        );
        for (cell, (upper, lower)) in cells.iter_mut().zip(upper.zip(lower)) {
            let factors = [upper[0], upper[1], lower[0], lower[1]];
            let (head, tail) = (
                f32x16::from_slice(simd, &cell[..16]),
                f32x16::from_slice(simd, &cell[15..]),
            );
            let mut sums = [f32x16::splat(simd, 0.0); 2];
            for factor in factors {
                sums = [
                    sums[0] + (head * factor).min(CLIP_THRESHOLD),
                    sums[1] + (tail * factor).min(CLIP_THRESHOLD),
                ];
            }
            let mut texture = f32x4::splat(simd, 0.0);
            for &value in &cell[18..27] {
                texture += (f32x4::simd_from(simd, factors) * value).min(CLIP_THRESHOLD);
            }
            (sums[0] * 0.5).store_slice(&mut cell[..16]);
            (sums[1] * 0.5).store_slice(&mut cell[15..]);
            (texture * (1.0 / 18f32.sqrt())).store_slice(&mut cell[27..]);
        }
    }
}
