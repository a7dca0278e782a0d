//! Sliding windows over all the cell grids of one photo.
//!
//! Windows are not copied. The cells are quantised once, the levels are stacked with one row
//! stride, and a window is the offset of its first cell. Its values are ordered by row, column and
//! channel.

use std::ops::Range;

use fearless_simd::{dispatch, prelude::*};
use fearless_simd_macros::simd;
use veduta_kernels::int8::{
    DEPTH_STEP, MAX_ACTIVATION, QuantisedRows, SIGNED_ZERO_POINT, quantise_activations,
};
use veduta_kernels::math::find_min_max;
use veduta_kernels::{Result, isa, require};

use crate::CellGrid;

/// The size, stride and grouping of sliding windows.
#[derive(Clone, Copy, Debug)]
pub struct WindowShape {
    /// The side of a window, in cells.
    pub size: usize,
    /// The distance between adjacent windows, in cells.
    pub stride: usize,
    /// The number of horizontal bands of equal height. A window's centre determines its band.
    pub band_count: usize,
}

/// Every window that lies wholly inside its grid, ordered by band, level, row and column.
#[derive(Clone)]
pub struct Windows {
    bytes: Vec<u8>,
    starts: Vec<u32>,
    boxes: Vec<[f32; 4]>,
    bands: Vec<Range<usize>>,
    size: usize,
    channels: usize,
    row_stride: usize,
    zero_point: u8,
    scale: f32,
}

impl Windows {
    /// Quantises `grids`, which must have equal channel counts. One smaller than a window is
    /// skipped.
    pub fn new(grids: &[CellGrid], shape: WindowShape) -> Result<Self> {
        let WindowShape {
            size,
            stride,
            band_count: bands,
        } = shape;
        require!(
            [size, stride, bands]
                .iter()
                .all(|count| (1..=64).contains(count)),
            "{shape:?} is out of range; expected 1 to 64 for each field"
        );
        let channels = grids.first().map_or(1, |grid| grid.shape()[2]);
        require!(
            grids.iter().all(|grid| grid.shape()[2] == channels),
            "the grids have different numbers of channels"
        );
        let row_stride = grids
            .iter()
            .map(|grid| grid.shape()[1] * channels)
            .max()
            .unwrap_or(0)
            .max(1);
        let byte_count = row_stride.saturating_mul(grids.iter().map(|grid| grid.shape()[0]).sum());
        require!(
            byte_count < u32::MAX as usize,
            "the grids hold more than 4 billion values"
        );

        let (mut min_value, mut max_value) = (0.0f32, 1e-20f32);
        for grid in grids {
            let (grid_min, grid_max) =
                dispatch!(isa::get_level(), simd => find_min_max(simd, grid.values()));
            (min_value, max_value) = (min_value.min(grid_min), max_value.max(grid_max));
        }
        let zero_point = if min_value < 0.0 {
            SIGNED_ZERO_POINT
        } else {
            0
        };
        let scale = max_value.max(-min_value) / f32::from(MAX_ACTIVATION - zero_point);
        let mut bytes = vec![0; byte_count + DEPTH_STEP];
        let mut rows = bytes.chunks_exact_mut(row_stride);
        for grid in grids {
            let width = grid.shape()[1] * channels;
            for (row, output) in (0..grid.shape()[0]).zip(&mut rows) {
                let values = &grid.values()[row * width..][..width];
                dispatch!(isa::get_level(), simd =>
                    quantise_activations(simd, values, 1.0 / scale, zero_point, output));
            }
        }
        let max_window_count = byte_count / channels / stride;
        let (starts, boxes) = (
            Vec::with_capacity(max_window_count),
            Vec::with_capacity(max_window_count),
        );
        let mut windows = Self {
            bytes,
            starts,
            boxes,
            bands: vec![],
            size,
            channels,
            row_stride,
            zero_point,
            scale,
        };
        (0..bands).for_each(|band| windows.add_band(grids, shape, band));
        Ok(windows)
    }

    fn add_band(&mut self, grids: &[CellGrid], shape: WindowShape, band: usize) {
        let (first_window, mut first_row) = (self.starts.len(), 0);
        // Remainder cells are split between both ends, so a mirrored photo has the same windows.
        let enumerate_positions = |cell_count: usize| {
            let position_count = (cell_count + 1).saturating_sub(shape.size);
            (position_count.saturating_sub(1) % shape.stride / 2..position_count)
                .step_by(shape.stride)
        };
        for grid in grids {
            let [rows, columns, _] = grid.shape();
            let row_template: Vec<_> = enumerate_positions(columns)
                .map(|column| {
                    (
                        column * self.channels,
                        grid.window_box(0, column, shape.size),
                    )
                })
                .collect();
            for row in enumerate_positions(rows) {
                let [_, top, _, bottom] = grid.window_box(row, 0, shape.size);
                if (((top + bottom) / 2.0 * shape.band_count as f32) as usize)
                    .min(shape.band_count - 1)
                    == band
                {
                    let start = (first_row + row) * self.row_stride;
                    self.starts.extend(
                        row_template
                            .iter()
                            .map(|(offset, _)| (start + offset) as u32),
                    );
                    self.boxes.extend(
                        row_template
                            .iter()
                            .map(|&(_, [left, _, right, _])| [left, top, right, bottom]),
                    );
                }
            }
            first_row += rows;
        }
        self.bands.push(first_window..self.starts.len());
    }

    /// Left, top, right and bottom of each window, in fractions of the photo.
    pub fn boxes(&self) -> &[[f32; 4]] {
        &self.boxes
    }

    /// The range of window indices in each band.
    pub fn bands(&self) -> &[Range<usize>] {
        &self.bands
    }

    /// The side of a window in cells, and its total number of values.
    pub fn size_and_depth(&self) -> (usize, usize) {
        (self.size, self.size * self.size * self.channels)
    }

    /// The value of one quantisation step.
    pub fn quantisation_scale(&self) -> f32 {
        self.scale
    }

    /// The windows in `range`, as the left operand of an int8 matrix product.
    pub fn rows(&self, range: Range<usize>) -> QuantisedRows<'_> {
        QuantisedRows {
            bytes: &self.bytes,
            starts: &self.starts[range],
            segment_stride: self.row_stride,
            zero_point: self.zero_point,
        }
    }

    /// Returns the dequantised values of window `index`.
    pub fn dequantise_window(&self, index: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.size_and_depth().1);
        for row in 0..self.size {
            let bytes = &self.bytes[self.starts[index] as usize + row * self.row_stride..]
                [..self.size * self.channels];
            values.extend(
                bytes
                    .iter()
                    .map(|&byte| (f32::from(byte) - f32::from(self.zero_point)) * self.scale),
            );
        }
        values
    }

    /// Returns the sum of squares of each window.
    pub fn compute_energies(&self) -> Vec<f32> {
        dispatch!(isa::get_level(), simd => compute_window_energies(simd, self))
    }
}

#[simd]
fn compute_window_energies<S: Simd>(_: S, windows: &Windows) -> Vec<f32> {
    let square_byte = |&byte: &u8| (i32::from(byte) - i32::from(windows.zero_point)).pow(2);
    let compute_cell_energy = |bytes: &[u8]| bytes.iter().map(square_byte).sum::<i32>() as f32;
    let mut sums: Vec<f32> = match windows.channels {
        // A compile-time length lets the sums over 8-channel texture cells be vectorised.
        8 => windows
            .bytes
            .as_chunks::<8>()
            .0
            .iter()
            .map(|bytes| compute_cell_energy(bytes))
            .collect(),
        channels => windows
            .bytes
            .chunks_exact(channels)
            .map(compute_cell_energy)
            .collect(),
    };
    for distance in [1, windows.row_stride / windows.channels] {
        let previous_sums = sums.clone();
        for step in 1..windows.size {
            for (sum, cell) in sums
                .iter_mut()
                .zip(&previous_sums[previous_sums.len().min(step * distance)..])
            {
                *sum += cell;
            }
        }
    }
    let (energy_scale, channels) = (windows.scale * windows.scale, windows.channels as u32);
    windows
        .starts
        .iter()
        .map(|start| sums[(start / channels) as usize] * energy_scale)
        .collect()
}
