//! Image features: pyramids, cell grids, and sliding windows over those grids.
//!
//! Coordinates start at zero in the top-left corner, with y pointing down. Every function processes
//! one photo on the calling thread; callers parallelise over photos.

pub mod cells;
mod grid;
pub mod hog;
mod image;
mod paint;
mod planes;
mod pooling;
mod projection;
mod pyramid;
pub mod sectors;
mod windows;

pub use grid::CellGrid;
pub use image::{Image, ImageView};
pub use paint::paint_boxes;
pub use projection::Projection;
pub use pyramid::{Pyramid, PyramidShape};
pub use windows::{WindowShape, Windows};
