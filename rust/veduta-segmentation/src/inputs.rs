//! The network's input: the texture and colour cells of [`veduta_image::cells`], on one grid.
//!
//! The grid has one cell per 8×8 pixels at the working size. Finer cells are averaged onto it, and
//! coarser ones are repeated. The last two values of a cell are its vertical position, and its
//! horizontal distance from the centre.

use veduta_image::{CellGrid, ImageView, Pyramid, PyramidShape, cells};
use veduta_kernels::Result;

/// The number of values per cell.
pub const INPUT_COUNT: usize = 80;
const CELL_SIZE: usize = 8;

/// The features of a photo's cells, indexed by row, column and channel.
pub struct NetworkInput {
    /// [`INPUT_COUNT`] values per cell.
    pub values: Vec<f32>,
    /// Rows and columns.
    pub shape: [usize; 2],
}

impl NetworkInput {
    /// Computes the input for `photo`, resampled to about `area` pixels.
    pub fn new(photo: ImageView, area: usize) -> Result<Self> {
        let pyramid = Pyramid::new(
            photo,
            PyramidShape {
                area,
                enlarge: true,
                level_count: 3,
                per_octave: 1,
                halving: true,
                colour: false,
            },
        )?;
        let [fine, middle, coarse] = [pyramid.level(0)?, pyramid.level(1)?, pyramid.level(2)?];
        let shape @ [rows, columns] = [fine.height() / CELL_SIZE, fine.width() / CELL_SIZE];
        let mut inputs = Self {
            values: vec![0.0; rows * columns * INPUT_COUNT],
            shape,
        };
        inputs.copy_channels::<8>(0, &cells::compute_gradient_cells(fine));
        inputs.copy_channels::<8>(8, &cells::compute_gradient_cells(coarse));
        inputs.copy_channels::<8>(16, &cells::compute_ridge_cells(fine));
        inputs.copy_channels::<8>(24, &cells::compute_ridge_cells(middle));
        inputs.copy_channels::<16>(32, &cells::compute_pattern_cells(fine));
        inputs.copy_channels::<24>(
            48,
            &cells::compute_colour_gradient_cells(pyramid.compute_colour_level(1)?.view()),
        );
        inputs.copy_channels::<6>(72, &cells::compute_colour_cells(pyramid.base()));
        for (index, cell) in inputs
            .values
            .as_chunks_mut::<INPUT_COUNT>()
            .0
            .iter_mut()
            .enumerate()
        {
            cell[78] = ((index / columns) as f32 + 0.5) / rows as f32;
            cell[79] = (((index % columns) as f32 + 0.5) / columns as f32 - 0.5).abs();
        }
        Ok(inputs)
    }

    /// Writes the channels from `first_channel` on. `grid` has 2, 1 or ½ times this resolution.
    fn copy_channels<const CHANNELS: usize>(&mut self, first_channel: usize, grid: &CellGrid) {
        let ([rows, columns], [source_rows, source_columns, _]) = (self.shape, grid.shape());
        let (source, step) = (
            grid.values().as_chunks::<CHANNELS>().0,
            usize::from(source_rows > rows),
        );
        let source_xs: Vec<_> = (0..columns).map(|x| x * source_columns / columns).collect();
        for (y, row) in self
            .values
            .chunks_exact_mut(columns * INPUT_COUNT)
            .enumerate()
        {
            let upper = &source[y * source_rows / rows * source_columns..];
            let lower = &upper[step * source_columns..];
            for (cell, &x) in row
                .as_chunks_mut::<INPUT_COUNT>()
                .0
                .iter_mut()
                .zip(&source_xs)
            {
                let [a, b, c, d] = [upper[x], upper[x + step], lower[x], lower[x + step]];
                let means: [f32; CHANNELS] =
                    std::array::from_fn(|k| (a[k] + b[k] + c[k] + d[k]) * 0.25);
                cell[first_channel..first_channel + CHANNELS].copy_from_slice(&means);
            }
        }
    }
}
