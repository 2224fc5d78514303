"""What every other part stands on: machine limits, private torch names, trees and comparisons."""
