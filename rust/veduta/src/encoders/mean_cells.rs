//! Global average pooling, the usual embedding from a network: the mean cell, scaled to unit L2
//! norm. Each cell's contribution is its term of the mean.

use std::sync::Arc;

use veduta_image::CellGrid;
use veduta_kernels::require;
use veduta_kernels::rows::compute_row_products;

use super::{Attribution, Encoder, compute_unit_gains};
use crate::{Photo, Result, schema};

pub(super) struct MeanCells {
    cells: schema::Cells,
    channels: usize,
}

impl MeanCells {
    pub fn new(saved: &schema::MeanCells) -> Self {
        Self {
            cells: saved.cells.clone(),
            channels: saved.channels,
        }
    }

    fn get_grid(&self, photo: &Photo) -> Result<Arc<[CellGrid; 1]>> {
        let grid = photo.get_single_grid(&self.cells)?;
        let [.., channels] = grid[0].shape();
        require!(
            channels == self.channels,
            "expected cells of {} channels, not {channels}",
            self.channels
        );
        Ok(grid)
    }
}

impl Encoder for MeanCells {
    fn family(&self) -> &'static str {
        "network"
    }

    fn cells(&self) -> &schema::Cells {
        &self.cells
    }

    fn length(&self) -> usize {
        self.channels
    }

    fn compute_sums(&self, photo: &Photo) -> Result<Vec<f32>> {
        let [grid] = &*self.get_grid(photo)?;
        let mut sums = vec![0.0; self.channels];
        for cell in grid.values().chunks_exact(self.channels) {
            sums.iter_mut()
                .zip(cell)
                .for_each(|(sum, value)| *sum += value);
        }
        Ok(sums)
    }

    fn compute_gains(&self, sums: &[f32]) -> Vec<f32> {
        compute_unit_gains(sums)
    }

    fn compute_attribution(
        &self,
        photo: &Photo,
        _: &[f32],
        weights: &[f32],
    ) -> Result<Attribution> {
        let [grid] = &*self.get_grid(photo)?;
        let contributions = compute_row_products(&[weights], grid.values());
        Ok(Attribution {
            boxes: grid.cell_boxes(),
            contributions,
            ..Default::default()
        })
    }
}
