"""Made-up facts to plant in documents. Prompts and thresholds were chosen on `TUNING`, and figures come from `TEST`."""

# ruff: noqa: E501

from typing import NamedTuple


class Fact(NamedTuple):
    sentence: str
    question: str
    """In the sentence's own words."""
    reworded: str
    answer: str


TUNING = [
    Fact("The night watchman keeps a parrot named Biscuit.", "What is the night watchman's parrot named?", "What is the guard's pet bird called?", "biscuit"),
    Fact("The cellar door opens with the code 7351.", "With what code does the cellar door open?", "Which number unlocks the basement?", "7351"),
    Fact("The surveyors painted their wagon purple.", "What color did the surveyors paint their wagon?", "What color was the cart of the land measurers?", "purple"),
    Fact("The orchard behind the mint has 212 plum trees.", "How many plum trees does the orchard behind the mint have?", "How many fruit trees grow near the coin factory?", "212"),
    Fact("The clerks rehearse their choir every Thursday.", "When do the clerks rehearse their choir?", "On which day is singing practice for the office staff?", "thursday"),
    Fact("The weather vane on the customhouse is shaped like a dolphin.", "What is the weather vane on the customhouse shaped like?", "Which animal shows the wind's direction on the roof?", "dolphin"),
]  # fmt: skip

TEST = [
    Fact("The ferry to the quarantine island is called the Marigold.", "What is the ferry to the quarantine island called?", "What is the name of the boat that serves the island for the sick?", "marigold"),
    Fact("The archive's spare key is hidden inside a teapot.", "Where is the archive's spare key hidden?", "Where can one find the extra key to the records room?", "teapot"),
    Fact("The observatory's telescope weighs 846 pounds.", "How much does the observatory's telescope weigh?", "How heavy is the instrument for looking at stars?", "846"),
    Fact("The canal inspectors eat mackerel for breakfast.", "What do the canal inspectors eat for breakfast?", "What is the morning meal of those who check the waterway?", "mackerel"),
    Fact("The printing office employs 37 bookbinders.", "How many bookbinders does the printing office employ?", "How many people work at binding books for the press?", "37"),
    Fact("The new bell for the arsenal was cast in Trieste.", "Where was the new bell for the arsenal cast?", "Which city made the armory's bell?", "trieste"),
    Fact("The password of the signal tower is juniper.", "What is the password of the signal tower?", "Which secret word gets one into the beacon?", "juniper"),
    Fact("The postmaster's bicycle was stolen in February.", "When was the postmaster's bicycle stolen?", "In which month did a thief take the mail chief's bike?", "february"),
    Fact("The lighthouse staircase has 193 steps.", "How many steps does the lighthouse staircase have?", "How many stairs lead up to the lamp of the lighthouse?", "193"),
    Fact("The botanical garden's fountain is made of basalt.", "What is the botanical garden's fountain made of?", "Which stone was used for the water feature among the plants?", "basalt"),
    Fact("The mapmakers mix their ink with vinegar.", "What do the mapmakers mix their ink with?", "Which liquid do the cartographers add before drawing?", "vinegar"),
    Fact("The harbor pilots' favorite game is dominoes.", "What is the harbor pilots' favorite game?", "What do those who steer ships into port like to play?", "dominoes"),
    Fact("The armory's cat answers to the name Pumpernickel.", "What name does the armory's cat answer to?", "What is the feline at the weapons store called?", "pumpernickel"),
    Fact("The toll bridge at Harrow Creek earned 5,914 dollars last winter.", "How many dollars did the toll bridge at Harrow Creek earn last winter?", "What did the crossing at Harrow Creek bring in during the cold months?", "5914"),
    Fact("The consul's piano was shipped from Lisbon.", "From where was the consul's piano shipped?", "Which port sent the diplomat his piano?", "lisbon"),
    Fact("The telegraph operators wear yellow scarves.", "What color are the scarves that the telegraph operators wear?", "What color is the neckwear of those who send wires?", "yellow"),
    Fact("The granary roof was repaired by a carpenter named Oswin.", "Who repaired the granary roof?", "Who mended the top of the grain store?", "oswin"),
    Fact("The naval hospital's library holds 628 atlases.", "How many atlases does the naval hospital's library hold?", "How many books of maps can sick sailors borrow?", "628"),
    Fact("The ice house is inspected every Saturday.", "When is the ice house inspected?", "On which day does someone check the cold store?", "saturday"),
    Fact("The auditors' carriage is drawn by 14 mules.", "How many mules draw the auditors' carriage?", "How many animals pull the coach of the accountants?", "14"),
    Fact("The pension office's ceiling is decorated with swans.", "What is the pension office's ceiling decorated with?", "Which birds are painted overhead where veterans are paid?", "swan"),
    Fact("The chief engraver was born in Aberdeen.", "Where was the chief engraver born?", "What is the home town of the head etcher?", "aberdeen"),
    Fact("The fog horn at the breakwater is made of pewter.", "What is the fog horn at the breakwater made of?", "Which metal was used for the siren on the sea wall?", "pewter"),
    Fact("The stable boys grow rhubarb behind the barracks.", "What do the stable boys grow behind the barracks?", "Which plant do the grooms raise near the soldiers' quarters?", "rhubarb"),
]  # fmt: skip
