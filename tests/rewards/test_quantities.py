"""Quantities are found in prose, and compared with their units, bounds and precision."""

import subprocess
import sys

import pytest

from rewards.quantities import quantities


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("paracetamol 500 mg twice a day for 3 days", ["500.0 milligram", "2.0 1/day", "3.0 day"]),
        ("Take 1-2 g three times daily, for two weeks", ["1.0 gram", "2.0 gram", "3.0 1/day", "2.0 week"]),
        ("BP 120/80 mm Hg, -2 at 5 pm", ["120.0 mmHg", "80.0 mmHg", "-2.0", "5.0"]),
        ("a 3x4cm mass, a 5-day course", ["3.0 centimeter", "4.0 centimeter", "5.0 day"]),
        ("CURB-65, B12, the 5th rib, 5-FU, one of them, once more", []),
        ("2 in 10 had 5 as a score", ["2.0", "10.0", "5.0"]),
        ("no more than 4 g, or 65 years or older", ["≤4.0 gram", "≥65.0 year"]),
        ("每次500毫克", ["500.0 milligram"]),
    ],
)
def test_every_quantity_in_prose_is_found(text, found):
    assert list(map(str, quantities(text))) == found


SAME = """500 mg = 0.5 g; 5.0 MG = 5 mg; 250 mcg = 0.25 mg; 250 µg = 250 ug; 5 cc = 5 mL; 1,000 IU = 1000 units
98.6 °F = 37 °C; 72 beats per minute = 72 bpm; 5000 cells/µL = 5 x10^9/L; 5000/mm3 = 5\u00d710⁹/L; 10³ = 1000
22.86 = 22.9; 22.85 = 22.9; 22.86 = 23; 0.33 = 0.3; -22.86 = -22.9; 154 lb = 70 kg; 1 g/L = 100 mg/dL; 5 mM = 5 mmol/L
more than 5 cm = > 50 mm; 14 days = 2 weeks; 5 million = 5,000,000; 1.23e3 = 1.2e3; 25 mg/mL = 125 mg/5 mL
16 kPa = 120 mmHg; 90 mL/min = 90 mL/min/1.73 m²; twenty-five percent = 25%; 4 mEq/L = 0.004 Eq/L
2 times per day = twice daily; 24 kg/m2 = 24 kg/m^2; 2000 mOsm = 2 Osm"""
DIFFERENT = """5 g = 5 mg; 5 mL = 5 mg; 5 = 5 mg; 5 mM = 5 mm; 5 mEq = 5 mmol; 37 °F = 37 °C; 10^9 = 10; 5 million = 5
5 cm = > 5 cm; at least 5 = > 5; 23 = 22.9; 22.95 = 22.9; 4.4 = 4; 1001 = 1000; 1400 mg = 1 g; 540 mg = 0.5 g
5 mg/kg = 5 mg; 5 IU = 5 mg; -5 = 5; 0.4 = 0; 5 MBq = 5 mBq; 5 °C/min = 5 °F/h"""


@pytest.mark.parametrize(
    ("pair", "equal"),
    [(pair, table is SAME) for table in (SAME, DIFFERENT) for pair in table.replace("\n", "; ").split("; ")],
)
def test_a_quantity_equals_its_reference_in_any_unit_to_the_references_precision(pair, equal):
    [said], [reference] = map(quantities, pair.split(" = "))
    assert said.equals(reference) is equal


def test_pint_is_not_loaded_until_units_differ():
    code = "from rewards.quantities import *; import sys; a, b = quantities('5 mg, 5.0 mg'); a.equals(b)"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('pint' in sys.modules)"]).returncode == 0
