//! [`CellGrid`], the output of every feature source and the input of every encoder.

use veduta_kernels::{Result, require};

/// A grid of feature vectors, with the position and size of its cells in the photo.
#[derive(Clone, Debug)]
pub struct CellGrid {
    values: Vec<f32>,
    shape: [usize; 3],
    origin: [f32; 2],
    step: [f32; 2],
}

impl CellGrid {
    /// `shape` is rows, columns, channels. `origin` is the first cell's top-left corner and `step`
    /// a cell's size, both as (x, y) in fractions of the photo's width and height.
    pub fn new(
        values: Vec<f32>,
        shape: [usize; 3],
        origin: [f32; 2],
        step: [f32; 2],
    ) -> Result<Self> {
        let value_count = shape
            .iter()
            .try_fold(1usize, |value_count, &side| value_count.checked_mul(side));
        require!(
            value_count == Some(values.len()),
            "{} values do not fill a grid of {shape:?}",
            values.len()
        );
        require!(
            shape[2] > 0,
            "shape is {shape:?}; expected at least one channel"
        );
        let is_finite = values
            .iter()
            .chain(&origin)
            .chain(&step)
            .fold(true, |all_finite, value| all_finite & value.is_finite());
        require!(is_finite, "the cells contain NaN or infinity");
        Ok(Self {
            values,
            shape,
            origin,
            step,
        })
    }

    /// An unvalidated grid whose first cell starts at the photo's top-left corner.
    pub(crate) fn with_zero_origin(values: Vec<f32>, shape: [usize; 3], step: [f32; 2]) -> Self {
        Self {
            values,
            shape,
            origin: [0.0; 2],
            step,
        }
    }

    /// The values, ordered by row, column and channel.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Consumes the grid, and returns its values.
    pub fn into_values(self) -> Vec<f32> {
        self.values
    }

    /// Returns a copy with `transform` applied to each value.
    pub fn map(&self, transform: impl Fn(f32) -> f32) -> Self {
        let values = self.values.iter().map(|&value| transform(value)).collect();
        Self { values, ..*self }
    }

    /// The [`Self::window_box`] of each cell, in row-major order.
    pub fn cell_boxes(&self) -> Vec<[f32; 4]> {
        let [rows, columns, _] = self.shape;
        (0..rows * columns)
            .map(|cell| self.window_box(cell / columns, cell % columns, 1))
            .collect()
    }

    /// Rows, columns and channels.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// Left, top, right and bottom of a square of `size` cells, in fractions of the photo.
    #[inline]
    pub fn window_box(&self, row: usize, column: usize, size: usize) -> [f32; 4] {
        let compute_x =
            |column: usize| (self.origin[0] + column as f32 * self.step[0]).clamp(0.0, 1.0);
        let compute_y = |row: usize| (self.origin[1] + row as f32 * self.step[1]).clamp(0.0, 1.0);
        [
            compute_x(column),
            compute_y(row),
            compute_x(column + size),
            compute_y(row + size),
        ]
    }
}
