//! Draws the report's charts as SVG.
//!
//! The page includes them without escaping, so they must hold only numbers and no text from the job or its config.

use anyhow::Result;
use plotters::coord::ranged1d::{AsRangedCoord, Ranged, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::{
    Cartesian2d, ChartBuilder, ChartContext, Circle, Color, Cross, DashedLineSeries, EmptyElement, FontDesc,
    IntoDrawingArea, IntoFont, IntoLogRange, LineSeries, RGBColor, SVGBackend, Text, TriangleMarker,
};

use super::curve::{self, Point};
use super::data::{AttemptReport, SavedCheckpoint};
use crate::text;

// The colours that the page's legend shows too.
pub const KEPT: RGBColor = RGBColor(37, 99, 235);
pub const REDONE: RGBColor = RGBColor(163, 170, 181);
pub const VALIDATION: RGBColor = RGBColor(217, 119, 6);
pub const CHECKPOINT: RGBColor = RGBColor(5, 150, 105);
pub const RESTART: RGBColor = RGBColor(124, 58, 237);
pub const NAN: RGBColor = RGBColor(220, 38, 38);

const LABELS: RGBColor = RGBColor(75, 85, 99);
const GRID: RGBColor = RGBColor(234, 236, 240);
const WIDTH: u32 = 1000;
/// The vertical axis is logarithmic if the highest value is more than this many times the lowest. A linear axis would
/// then flatten all but the highest values.
const LOG_SCALE_RATIO: f64 = 20.0;
const MAX_CHECKPOINT_MARKERS: usize = 150;

/// What a chart shows, by step.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantity {
    /// The training loss, with markers for validation losses, checkpoints and NaNs.
    Loss,
    TokensPerSecond,
    StepsPerSecond,
}

/// One chart, with a line for each attempt.
pub struct Plot<'a> {
    pub attempts: &'a [AttemptReport],
    pub checkpoints: &'a [SavedCheckpoint],
    pub quantity: Quantity,
}

/// A chart being drawn, whose vertical axis `Y` is linear or logarithmic.
type Canvas<'a, 'svg, Y> = ChartContext<'a, SVGBackend<'svg>, Cartesian2d<RangedCoordf64, Y>>;

/// The edges of a chart, in steps and in values.
#[derive(Clone, Copy)]
struct Edges {
    left: f64,
    right: f64,
    bottom: f64,
    top: f64,
}

impl Edges {
    /// Moves a step onto the chart, since plotters overflows on a point that is far off it.
    fn clamp_step(self, step: u64) -> f64 {
        (step as f64).clamp(self.left, self.right)
    }

    fn clamp(self, &(step, value): &Point) -> (f64, f64) {
        (self.clamp_step(step), value.clamp(self.bottom, self.top))
    }
}

impl Plot<'_> {
    /// Returns the chart, or `None` if there is nothing to draw.
    pub fn svg(&self) -> Result<Option<String>> {
        let Some([low, high]) = self.value_bounds() else { return Ok(None) };
        let [left, right] = self.step_bounds();
        let mut svg = String::new();
        if low > 1e-30 && high > LOG_SCALE_RATIO * low {
            let edges = Edges { left, right, bottom: low / 1.25, top: high * 1.25 };
            self.draw(&mut svg, (edges.bottom..edges.top).log_scale(), edges)?;
        } else {
            let margin = (high - low) / 12.0;
            let bottom = if self.quantity == Quantity::Loss { low - margin } else { 0.0 };
            let edges = Edges { left, right, bottom, top: high + margin.max(high / 50.0) };
            self.draw(&mut svg, edges.bottom..edges.top, edges)?;
        }
        Ok(Some(svg))
    }

    /// The points of the attempt's line.
    fn line_of(&self, attempt: &AttemptReport) -> Vec<Point> {
        let per_step = match self.quantity {
            Quantity::Loss => return attempt.loss.clone(),
            Quantity::TokensPerSecond => attempt.tokens_per_step.unwrap_or(1) as f64,
            Quantity::StepsPerSecond => 1.0,
        };
        attempt.seconds_per_step.iter().map(|(step, seconds)| (*step, per_step / seconds)).collect()
    }

    fn value_bounds(&self) -> Option<[f64; 2]> {
        let mut points: Vec<Point> = self.attempts.iter().flat_map(|attempt| self.line_of(attempt)).collect();
        if self.quantity == Quantity::Loss {
            points.extend(self.attempts.iter().flat_map(|attempt| &attempt.validation_loss));
        }
        curve::bounds(points.iter().map(|(_, value)| value.clamp(-1e30, 1e30)))
    }

    fn step_bounds(&self) -> [f64; 2] {
        let steps = self.attempts.iter().flat_map(|attempt| {
            let last_drawn = self.line_of(attempt).last().map(|(step, _)| *step);
            [Some(attempt.resumed_from.unwrap_or(0)), attempt.last_step, last_drawn]
        });
        curve::bounds(steps.flatten().map(|step| step as f64)).unwrap_or([0.0, 1.0])
    }

    fn draw<Y>(&self, svg: &mut String, vertical_axis: Y, edges: Edges) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64>,
        Y::CoordDescType: ValueFormatter<f64>,
    {
        let height = if self.quantity == Quantity::Loss { 380 } else { 220 };
        let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        let mut canvas = ChartBuilder::on(&area)
            .margin(10)
            .margin_right(36)
            .x_label_area_size(26)
            .y_label_area_size(56)
            .build_cartesian_2d(edges.left..edges.right, vertical_axis)?;
        canvas
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .axis_style(REDONE)
            .y_labels(6)
            .label_style(font().color(&LABELS))
            .x_label_formatter(&|step| step_label(*step))
            .y_label_formatter(&|value| value_label(*value))
            .draw()?;

        self.draw_restarts(&mut canvas, edges)?;
        for attempt in self.attempts {
            self.draw_line(&mut canvas, edges, attempt)?;
        }
        if self.quantity == Quantity::Loss {
            self.draw_loss_markers(&mut canvas, edges)?;
        }
        Ok(area.present()?)
    }

    /// Draws a dashed line, with the attempt's number, at the step from which each later attempt resumed.
    fn draw_restarts<Y: Ranged<ValueType = f64>>(&self, canvas: &mut Canvas<'_, '_, Y>, edges: Edges) -> Result<()> {
        for attempt in self.attempts.iter().skip(1).filter(|attempt| attempt.last_step.is_some()) {
            let step = attempt.resumed_from.unwrap_or(0) as f64;
            canvas.draw_series(DashedLineSeries::new(
                [(step, edges.bottom), (step, edges.top)],
                4,
                4,
                RESTART.into(),
            ))?;
            // If several attempts resumed from one step, only the last of them gets a label.
            let is_superseded = self.attempts.iter().any(|later| {
                later.attempt > attempt.attempt
                    && later.last_step.is_some()
                    && later.resumed_from == attempt.resumed_from
            });
            if !is_superseded {
                let label = Text::new(attempt.attempt.to_string(), (4, 2), font().color(&RESTART));
                canvas.draw_series([EmptyElement::at((step, edges.top)) + label])?;
            }
        }
        Ok(())
    }

    /// Draws the attempt's line, with the steps that were lost in grey.
    fn draw_line<Y: Ranged<ValueType = f64>>(
        &self,
        canvas: &mut Canvas<'_, '_, Y>,
        edges: Edges,
        attempt: &AttemptReport,
    ) -> Result<()> {
        let points = self.line_of(attempt);
        let kept = points.partition_point(|(step, _)| attempt.kept_through.is_none_or(|limit| *step <= limit));
        let points: Vec<(f64, f64)> = points.iter().map(|point| edges.clamp(point)).collect();
        if kept < points.len() {
            let lost = &points[kept.saturating_sub(1)..];
            canvas.draw_series(LineSeries::new(lost.iter().copied(), REDONE.stroke_width(4)))?;
        }
        let width = if kept < 500 { 2 } else { 1 };
        canvas.draw_series(LineSeries::new(points[..kept].iter().copied(), KEPT.stroke_width(width)))?;
        // A line through a single point would be invisible.
        if let [point] = points[..] {
            canvas.draw_series([Circle::new(point, 2, KEPT.filled())])?;
        }
        Ok(())
    }

    /// Draws the validation losses, the checkpoints along the bottom, and the NaNs along the top.
    fn draw_loss_markers<Y: Ranged<ValueType = f64>>(
        &self,
        canvas: &mut Canvas<'_, '_, Y>,
        edges: Edges,
    ) -> Result<()> {
        let validations: Vec<&Point> = self.attempts.iter().flat_map(|attempt| &attempt.validation_loss).collect();
        let radius = if validations.len() > 100 { 2 } else { 4 };
        canvas.draw_series(
            validations.iter().map(|point| Circle::new(edges.clamp(point), radius, VALIDATION.filled())),
        )?;

        let every_nth = self.checkpoints.len().div_ceil(MAX_CHECKPOINT_MARKERS).max(1);
        let saved_steps = self.checkpoints.iter().rev().step_by(every_nth).map(|checkpoint| checkpoint.step as f64);
        let markers = saved_steps
            .filter(|step| (edges.left..=edges.right).contains(step))
            .map(|step| EmptyElement::at((step, edges.bottom)) + TriangleMarker::new((0, -4), 5, CHECKPOINT.filled()));
        canvas.draw_series(markers)?;

        let nans = self.attempts.iter().flat_map(|attempt| &attempt.nan_steps);
        canvas
            .draw_series(nans.map(|step| Cross::new((edges.clamp_step(*step), edges.top), 4, NAN.stroke_width(2))))?;
        Ok(())
    }
}

fn font() -> FontDesc<'static> {
    ("sans-serif", 15).into_font()
}

/// A tick between two steps gets no label.
fn step_label(step: f64) -> String {
    if step.fract() == 0.0 { format!("{step:.0}") } else { String::new() }
}

fn value_label(value: f64) -> String {
    if value.fract() == 0.0 && value.abs() < 1e3 { value.to_string() } else { text::format_number(value) }
}
